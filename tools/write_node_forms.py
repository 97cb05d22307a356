"""Writes fastnorm/onnx/reader/forms_table.py from the installed onnx. Run it for each new opset."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
from onnx.defs import OpSchema

TABLE = Path(__file__).parents[1] / "fastnorm/onnx/reader/forms_table.py"
HEAD = '''"""Written by tools/write_node_forms.py; do not edit. forms.py explains the rows."""

# ruff: noqa: E501
'''
_OPTION = OpSchema.FormalParameterOption
_LETTERS = {_OPTION.Single: "r", _OPTION.Optional: "o", _OPTION.Variadic: "v"}
# Python does not see that these take only some counts of optional outputs.
_FIRST_OUTPUT_ONLY = {"BatchNormalization"}


def _places(parameters: Sequence[OpSchema.FormalParameter], fewest: int) -> str:
    letters = "".join(_LETTERS[parameter.option] for parameter in parameters)
    required = letters[:fewest].replace("v", "r").ljust(fewest, "r")
    return required + ("v" if letters.endswith("v") else letters[fewest:]) or "-"


def _form(schema: OpSchema) -> str:
    if schema.deprecated:
        return "deprecated"
    outputs = schema.outputs[: 1 if schema.name in _FIRST_OUTPUT_ONLY else None]
    attributes = [
        f"{name}{'!' if attribute.required else '?'}{attribute.type.value}"
        for name, attribute in sorted(schema.attributes.items())
    ]
    return " ".join(
        [_places(schema.inputs, schema.min_input), _places(outputs, schema.min_output), *attributes]
    )


def rows(last_opset: int) -> Iterator[str]:
    schemas = [
        schema
        for schema in onnx.defs.get_all_schemas_with_history()
        if not schema.domain and schema.since_version <= last_opset
    ]
    schemas.sort(key=lambda schema: (schema.name, schema.since_version))
    for (name, form), alike in itertools.groupby(schemas, lambda schema: (schema.name, _form(schema))):
        yield f"{name} {next(alike).since_version} {form}\n"


if __name__ == "__main__":
    last = onnx.defs.onnx_opset_version()
    TABLE.write_text(f'{HEAD}LAST_LISTED_OPSET = {last}\nROWS = """\n{"".join(rows(last))}"""\n')
