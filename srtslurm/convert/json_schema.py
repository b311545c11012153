"""JSON Schemas for editors."""

from typing import Any

from srtslurm.recipe.model import Recipe
from srtslurm.site.cluster import Cluster

_DRAFT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def cluster_schema() -> dict[str, Any]:
    return _DRAFT | Cluster.model_json_schema()


def recipe_schema() -> dict[str, Any]:
    """Describes a single recipe, a grid, or a base with variants. What only a whole point shows is left to `check`."""
    recipe = _as_typed(Recipe.model_json_schema())
    definitions = recipe.pop("$defs")
    properties = recipe["properties"]
    restart = definitions["Role"]["properties"]["restart"]
    definitions["Role"]["properties"]["restart"] = {"anyOf": [restart, {"type": "string"}]}
    properties["topology"]["anyOf"].append({"type": "array", "items": {"type": "string"}})
    properties["sweep"] = {"type": "object", "description": "Names to lists of values, which fill `{name}`."}
    definitions["Recipe"] = {**recipe, "patternProperties": {"^x-": {}}}
    variants = {
        "type": "object",
        "required": ["base"],
        "properties": {"schema": properties["schema"], "base": {"$ref": "#/$defs/Recipe"}},
        "patternProperties": {"^(zip_)?override_": {"type": "object"}, "^x-": {}},
        "additionalProperties": False,
    }
    return {
        **_DRAFT,
        "if": {"required": ["base"]},
        "then": variants,
        "else": {"$ref": "#/$defs/Recipe"},
        "$defs": definitions,
    }


def _as_typed(node: Any) -> Any:
    """Widens the models' schema to what files hold: placeholders, a type in place of its section, partial bases."""
    if isinstance(node, list):
        return list(map(_as_typed, node))
    if not isinstance(node, dict):
        return node
    node = {
        name: _as_typed(value) for name, value in node.items() if not (name == "required" and isinstance(value, list))
    }
    if "discriminator" in node:
        node["anyOf"] = [*node.pop("oneOf"), {"enum": list(node.pop("discriminator")["mapping"])}]
    if node.get("default") == float("inf"):
        node["default"] = "inf"
    if node.get("type") in ("integer", "number", "boolean"):
        node |= {"type": [node["type"], "string"], "pattern": r"^\{[\w-]+\}$"}
    elif node.get("type") == "string" and "enum" not in node and "const" not in node:
        node["type"] = ["string", "number"]
    return node
