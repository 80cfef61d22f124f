"""What can be checked of the manifests without Docker or Kubernetes."""

import json
import re
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from ray._private import ray_constants
from ray.serve.schema import ServeDeploySchema

from samebits import StartupError
from samebits.deploy import serve
from samebits.deploy.cli.commands import configure, parse
from samebits.deploy.serve import read_arguments
from tests.support.documented import documented
from tests.support.server import REPOSITORY

DOCKERFILE = (REPOSITORY / "deploy/Dockerfile").read_text()
RAYS_DRAIN_LIMIT = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"


def options_in(text):
    [application] = ServeDeploySchema.model_validate(yaml.safe_load(text)).applications
    assert application.import_path == "samebits.deploy.serve:build_app"
    return read_arguments(application.args)


def test_the_documented_arguments_mean_what_the_yaml_does():
    words = documented("guide/deployment.md", "build_app")
    typed = read_arguments(dict(word.split("=") for word in words[-2:]))
    assert typed == options_in((REPOSITORY / "deploy/serve.yaml").read_text())


def test_arguments_from_a_command_line_get_their_types():
    given = {"model": "7", "invariant": "false", "api-key": "123", "tensor_parallel_size": "2"}
    engine, front, _ = read_arguments(
        given | {"speculative_config": '{"method": "ngram", "num_speculative_tokens": 2}'}
    )
    assert (engine.model, engine.invariant, engine.tensor_parallel_size) == ("7", False, 2)
    assert (engine.speculative_config, front.api_key) == (
        {"method": "ngram", "num_speculative_tokens": 2},
        "123",
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "`model`"),
        ({"model": "m", "tp": 2}, "no option `tp`"),
        ({"model": "m", "max_model_len": "long"}, "--max-model-len must be a whole number"),
        ({"model": "m", "max_num_seqs": "many"}, "`max_num_seqs` is malformed"),
        ({"model": "m", "ray_address": "auto"}, "Leave `ray_address` out"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(StartupError, match=cause):
        read_arguments(arguments)


def test_the_ray_service_has_what_its_application_needs():
    spec = yaml.safe_load((REPOSITORY / "deploy/rayservice.yaml").read_text())["spec"]
    engine, _, fleet = options_in(spec["serveConfigV2"])
    [group] = spec["rayClusterConfig"]["workerGroupSpecs"]
    pod = group["template"]["spec"]
    gpus = group["minReplicas"] * int(pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert engine.enable_expert_parallel and engine.tensor_parallel_size == gpus == 8
    assert engine.device == "cuda"
    for each in (pod, spec["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]):
        variables = {entry["name"]: entry.get("value") for entry in each["containers"][0]["env"]}
        rays_limit = float(variables[RAYS_DRAIN_LIMIT])
        assert each["terminationGracePeriodSeconds"] > rays_limit > fleet.drain_timeout
    assert hasattr(ray_constants, RAYS_DRAIN_LIMIT)
    assert f"ray[serve]=={spec['rayClusterConfig']['rayVersion']}" in DOCKERFILE


def test_a_ray_that_cannot_be_kept_on_loopback_is_refused(monkeypatch):
    monkeypatch.setattr(serve, "get_node_ip_address", lambda: "127.0.0.1")
    monkeypatch.delattr(serve.serve_replica, "add_port_to_grpc_server")
    with pytest.raises(StartupError, match="on every interface"):
        serve._stay_on_loopback()
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    [ray] = [each for each in map(Requirement, project["dependencies"]) if each.name == "ray"]
    assert any(each.operator == "<" for each in ray.specifier)


def test_the_image_finds_gkes_driver_and_infiniband():
    assert re.search(r"^ENV .*LD_LIBRARY_PATH=\S*/usr/local/nvidia/lib64", DOCKERFILE, re.M)
    installed = re.search(r"apt-get install (.*)", DOCKERFILE)[1].split()
    assert {"libibverbs1", "ibverbs-providers"} <= set(installed)


def test_the_image_copies_the_package_and_runs_a_valid_command():
    copied = {name for line in re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.M) for name in line.split()}
    linked = {path.name for path in (REPOSITORY / "samebits").iterdir() if path.is_symlink()}
    assert copied == linked | {"samebits", "pyproject.toml", "README.md"}
    assert copied == set(re.findall(r"!(.*)", (REPOSITORY / "deploy/Dockerfile.dockerignore").read_text()))
    program, *arguments = json.loads(re.search(r"^CMD (.*)", DOCKERFILE, re.M)[1])
    assert program == "samebits" and configure(parse(arguments)).invariant

    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    allowed = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    pins = re.findall(r'"(\w+)\S*==([\d.]*\d)', DOCKERFILE)
    assert len(pins) == 2 and all(version in allowed[name] for name, version in pins)
