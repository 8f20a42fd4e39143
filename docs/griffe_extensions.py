"""Griffe extensions that make the API reference show the signatures that users call."""

import griffe


class BareClassVariables(griffe.Extension):
    """Exclude `name: ClassVar = ...` from dataclass signatures. Griffe recognizes only `ClassVar[type]`."""

    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: object) -> None:
        if str(attr.annotation) == "ClassVar":
            attr.labels.discard("instance-attribute")


class ConstantDefaults(griffe.Extension):
    """Show a default such as `DEFAULT_WINDOW` as the constant's value."""

    def on_function(self, *, func: griffe.Function, **_: object) -> None:
        for parameter in func.parameters:
            default = parameter.default
            if isinstance(default, griffe.ExprName) and default.name.startswith("DEFAULT_"):
                parameter.default = func.modules_collection[default.canonical_path].value
