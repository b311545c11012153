"""Sections of a recipe whose `type` picks their model: the engine, the frontend and the benchmark."""

import contextlib
import functools
import importlib
import operator
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, get_args

from pydantic import BaseModel, Field, GetCoreSchemaHandler, GetJsonSchemaHandler, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, core_schema

from srtslurm.fields import M, Model


class TypeRegistry(Mapping[str, type[M]]):
    """Each type's model, which is imported when it is first asked for. Importing all would slow every command."""

    def __init__(self, package: str, places: dict[str, str]) -> None:
        """`places` has each type's `module.Class` within the package."""
        self._package = package
        self._places = places
        self._models: dict[str, type[M]] = {}

    def __getitem__(self, name: str) -> type[M]:
        if name not in self._models:
            module, _, model = self._places[name].partition(".")
            self._models[name] = getattr(importlib.import_module(f"{self._package}.{module}"), model)
        return self._models[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class OneOf:
    """The annotation of such a section. The type alone may stand for the section.

    A discriminated union does the same, but needs every member. So one is built only to word a mistake, or for the
    JSON Schema.
    """

    registry: ClassVar[Mapping[str, type[Model]]]
    default: ClassVar[str]

    @classmethod
    @functools.cache
    def union(cls) -> TypeAdapter[Model]:
        members: Any = functools.reduce(operator.or_, cls.registry.values())
        tagged: Any = Annotated[members, Field(discriminator="type")]
        return TypeAdapter(tagged)

    @classmethod
    def validate(cls, section: Any) -> Model:
        if isinstance(section, str):
            section = {"type": section}
        if isinstance(section, dict):
            section = {**section, "type": section.get("type") or cls.default}
            if model := cls.registry.get(str(section["type"])):
                with contextlib.suppress(ValidationError):
                    return model.model_validate(section)
        return cls.union().validate_python(section)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(cls.validate)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return handler(cls.union().core_schema)


def models_in(annotation: Any) -> list[type[BaseModel]]:
    """The models that a field of this annotation may hold."""
    if arguments := get_args(annotation):
        return [model for argument in arguments for model in models_in(argument)]
    if isinstance(annotation, type) and issubclass(annotation, OneOf):
        return list(annotation.registry.values())
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return []
