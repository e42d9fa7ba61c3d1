"""Files that the real package wrote give the verdicts in their index."""

import json

import pytest

import capneg
import capneg.manifest as ours
from capneg.manifest import describe_manifest, is_manifest, token_payload
from capneg_schemas.documents import Descriptor, convert
from tests.support.processes import ROOT

FOLDER = ROOT.parent / "shared/samples/manifests"
if not FOLDER.exists():
    pytest.skip("the samples are not in this checkout", allow_module_level=True)
INDEX = json.loads((FOLDER / "index.json").read_bytes())
KEY = INDEX["secret_key"]


def samples(*kinds):
    chosen = [sample for sample in INDEX["files"] if sample["kind"] in kinds]
    return pytest.mark.parametrize("sample", chosen, ids=lambda sample: sample["file"])


@pytest.fixture(autouse=True)
def _at_the_time_of_the_index(clock):
    clock(INDEX["evaluate_at"])


@samples("manifest")
def test_manifests(sample, run):
    path = FOLDER / sample["file"]
    result = run("manifest verify --json --secret-key", KEY, "--manifest", path)
    assert result.code == sample["original_cli_exit"]
    if sample["expected"] == "unsupported_version":
        assert result.data["error"]["code"] == "unsupported_version"
    else:
        assert result.data["reason"] == sample["original_reason"]
    if sample["expected"] == "valid":
        token = run("manifest tokenize --secret-key", KEY, "--manifest", path).out
        assert token == (FOLDER / path.name.replace("manifest.json", "token.txt")).read_text()


@samples("token")
def test_tokens(sample, run):
    result = run(
        "manifest untokenize --json --secret-key", KEY, "--token-file", FOLDER / sample["file"]
    )
    assert result.data.get("error", {"code": "valid"})["code"] == sample["expected"]


@samples("manifest", "token")
def test_descriptors(sample):
    text = (FOLDER / sample["file"]).read_text(encoding="utf-8")
    data = token_payload(text) or json.loads(text)
    assert is_manifest(data)
    try:
        convert(describe_manifest(data, "m", secret_key=KEY, warn=len), Descriptor, "descriptor")
        verdict = "valid"
    except capneg.InvalidInput as error:
        verdict = error.code
    assert verdict == sample["expected"]


@samples("negotiation")
def test_negotiations(sample, run):
    path = FOLDER / sample["file"]
    flags = "--secret-key", KEY, "--negotiation", path
    strict = run("negotiate status", *flags)
    assert strict.code == (sample["expected"] != "valid" or strict.data["state"] == "bound")
    result = run("negotiate status --accept-weak-binding", *flags)
    assert result.data["verdict"] == sample["expected"]
    assert result.code == (sample["expected"] != "valid")
    assert sample["original_status"].items() <= result.data.items()
    data = json.loads(path.read_bytes())
    assert ours.Negotiation.from_dict(data).to_dict() == data


def test_the_report(run):
    files = FOLDER / "01_typical.manifest.json", "--requirements", FOLDER / "r01.requirements.json"
    result = run("negotiate diff-report --manifest", *files)
    original = json.loads((FOLDER / "r01.report.json").read_bytes())
    assert (result.code, result.data.keys()) == (1, original.keys())
    mine, theirs = result.data["findings"], original["findings"]
    assert [each["requirement"] for each in mine] == [each["requirement"] for each in theirs]
    assert [each["severity"] for each in mine] == ["OK", "WARN", "ERROR", "OK", "ERROR", "OK"]


def test_no_other_sample_is_taken_for_a_manifest():
    others = [*FOLDER.glob("[nr]*.json"), *FOLDER.with_name("a2a").glob("*.json")]
    taken = []
    for path in others:
        try:
            taken += [path.name] * is_manifest(json.loads(path.read_bytes()))
        except ValueError:
            continue
    assert others
    assert taken == []
