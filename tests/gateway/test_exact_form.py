"""A listing is taken for the last one only if no client could tell them apart."""

import json

from capneg._upstream import exact_form


def test_values_that_python_finds_equal_differ_as_their_json_does():
    texts = ["1", "true", "1.0", '"1"', "0", "false", "0.0", "-0.0", "null", '"\\ud800"']
    forms = {exact_form(json.loads(f'{{"default": {text}}}')) for text in texts}
    assert len(forms) == len(texts)


def test_it_does_not_matter_which_objects_are_shared():
    schema = {"type": "string"}
    shared = [schema, schema]
    assert exact_form(shared) == exact_form(json.loads(json.dumps(shared)))
