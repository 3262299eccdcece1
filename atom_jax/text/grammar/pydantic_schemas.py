"""The JSON schema of a pydantic model, made to say what the class really accepts."""

from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue


class _Generator(GenerateJsonSchema):
    def set_schema(self, schema: Any) -> JsonSchemaValue:
        return _allowing_repeats(super().set_schema(schema))

    def frozenset_schema(self, schema: Any) -> JsonSchemaValue:
        return _allowing_repeats(super().frozenset_schema(schema))

    def dict_schema(self, schema: Any) -> JsonSchemaValue:
        """A key of JSON is text, which pydantic's schema forgets to say of integer keys."""
        described, keys = super().dict_schema(schema), schema.get("keys_schema")
        names = self.resolve_ref_schema(self.generate_inner(keys)) if keys else {}
        if "patternProperties" in described:
            described["additionalProperties"] = False
        elif names.get("type") == "integer" and "enum" in names:
            described["propertyNames"] = {"enum": [str(number) for number in names["enum"]]}
        elif names == {"type": "integer"}:
            described["propertyNames"] = {"pattern": "^(0|-?[1-9][0-9]*)$"}
        return described


def _allowing_repeats(described: JsonSchemaValue) -> JsonSchemaValue:
    """A set's schema without `uniqueItems`: no grammar can forbid a repeat, but a set drops it."""
    if described.get("minItems", 0) > 1:
        raise ValueError(
            "A set with a min_length above 1 cannot be enforced, since its items may repeat. "
            "Use a list, or drop min_length."
        )
    return {keyword: value for keyword, value in described.items() if keyword != "uniqueItems"}


def schema_of(model: Any) -> Any:
    if isinstance(model, type) and issubclass(model, pydantic.BaseModel):
        return model.model_json_schema(schema_generator=_Generator)
    return model.model_json_schema()
