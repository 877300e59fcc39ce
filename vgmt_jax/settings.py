"""The base class of typed settings, the ranges that their fields share, and the search settings."""

from typing import Annotated

import msgspec

from vgmt_jax.errors import UserError

MAX_BEAM = 100

type Positive = Annotated[int, msgspec.Meta(ge=1)]
type Count = Annotated[int, msgspec.Meta(ge=0)]
type Weight = Annotated[float, msgspec.Meta(ge=0)]
type Fraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An immutable record whose types and ranges are checked when it is parsed.

    Subclass it with `frozen=True`, and declare each setting as an annotated field with a default.
    """


class SearchSettings(Settings, frozen=True):
    """The beam search's settings, which a model directory stores."""

    beam: Annotated[int, msgspec.Meta(ge=1, le=MAX_BEAM)] = 5
    # A finished hypothesis scores its log-probability over its length (with `</s>`) to this power.
    length_penalty: Annotated[float, msgspec.Meta(ge=0, le=10)] = 1.0


def parse_config[Record](values: object, record_type: type[Record], prefix: str) -> Record:
    """Converts nested dictionaries to a record. A string converts to a field's number or boolean.

    Args:
        values: The fields' values.
        record_type: A `Settings` subclass, or any other type that msgspec supports.
        prefix: The name of `values` in an error message, such as `config.pretrain`.

    Raises:
        UserError: A key is unknown, or its value has the wrong type or range.
    """
    try:
        return msgspec.convert(values, record_type, strict=False)
    except msgspec.ValidationError as error:
        cause, _, key_path = str(error).partition(" - at `$")
        raise UserError(f"{prefix}{key_path.rstrip('`')}: {cause}") from None
