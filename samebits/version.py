"""The release's number."""

from importlib import metadata


def release() -> str:
    try:
        return metadata.version("samebits")
    except metadata.PackageNotFoundError:  # run from a checkout that was never installed
        return "unknown"
