"""What a line says around its choices, against their receipts. This needs no model."""

from samebits.deploy.batch.json_lines import Json
from samebits.deploy.batch.records import FORMAT, line_name
from samebits.deploy.replay.differences import differences, shown
from samebits.deploy.replay.reading import Line, unknown_version
from samebits.deploy.replay.verdicts import MATCH, Verdict, mismatch


def check_envelope(line: Line) -> Verdict:
    """A field that the line leaves out misleads nobody, and passes."""
    receipts, stamp = line.receipts, line.stamp
    if stamp.get("format", FORMAT) != FORMAT:
        return unknown_version(f"its batch is in format {shown(stamp['format'])}")
    if not line.response or len(receipts) < len(line.entries):
        return MATCH
    if "request" in stamp and (verdict := _check_names(line)) != MATCH:
        return verdict
    if line.record.get("error"):
        return mismatch("It has both an answer and an error.")
    samples = [each.sampling.choice for each in receipts]
    per_prompt = max(samples) + 1
    if samples[1:] and samples != [index % per_prompt for index in range(len(samples))]:
        return mismatch(f"Its choices are out of order: their receipts are of the samples {shown(samples)}.")
    prompt = sum(len(each.prompt_token_ids) for each in receipts if each.sampling.choice == 0)
    answer = sum(len(each.token_ids) for each in receipts)
    usage = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
    claims: list[tuple[tuple[str, ...], object, Json]] = []
    for (_, _, choice), receipt in zip(line.entries, receipts, strict=True):
        spans = [
            {"start": span.start, "end": span.end, "system_fingerprint": span.fingerprint}
            for span in receipt.weight_spans
        ]
        claims += [
            ((), choice, {"weight_spans": spans}),
            (("samebits",), stamp, {"seed": receipt.sampling.seed}),
        ]
        if len(spans) == 1 and "weight_spans" not in choice:
            claims += [
                ((), line.response, {"system_fingerprint": spans[0]["system_fingerprint"]}),
                (("samebits",), stamp, {"fingerprint": spans[0]["system_fingerprint"]}),
            ]
    if not line.is_delta(0):  # a chunk's usage covers the choices of other chunks too
        claims.append((("usage",), line.response.get("usage"), usage))
    claims.append((("response",), line.record.get("response"), {"status_code": 200}))
    if len(receipts) > 1:
        claims += [((), entry.choice, {"index": index}) for index, entry in enumerate(line.entries)]
    for path, given, expected in claims:
        for name in expected if isinstance(given, dict) else ():
            assert isinstance(given, dict)
            if given.get(name) is not None and not _rounded_seed(name, given[name], expected[name]):
                for difference in differences(given[name], expected[name], path=(*path, name)):
                    return mismatch(difference.describe("the file has", "the receipts give"))
    return MATCH


def _check_names(line: Line) -> Verdict:
    """run-batch derives them from the request, so they show an answer that was moved to another line."""
    name, response = line_name([line.custom_id, line.stamp["request"]]), line.record.get("response")
    ids = [(line.record.get("id"), f"batch_req_{name}")]
    if isinstance(response, dict):
        ids.append((response.get("request_id"), name))
    if any(given not in (None, expected) for given, expected in ids):
        return mismatch(f"This answer was not written for the `custom_id` {shown(line.custom_id)}.")
    return MATCH


def _rounded_seed(name: str, given: object, expected: object) -> bool:
    """Unlike a receipt, the line holds a large seed as a number, which many tools round."""
    if name != "seed" or not isinstance(given, int | float) or not isinstance(expected, int):
        return False
    return 2**53 <= abs(given) <= 2**64 and float(given) == float(expected)
