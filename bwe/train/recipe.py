"""A training recipe: the TOML file that says which network learns from what, and how."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from bwe.errors import BweError
from bwe.models.settings import Settings, parse_settings

RECIPES = Path(__file__).parent / "recipes"
Count = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]
Weight = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]


class Data(Settings, frozen=True):
    batch_size: Count
    crop_seconds: Positive
    codecs: dict[str, Weight] = msgspec.field(default_factory=lambda: {"clean": 1.0})
    input_rates: tuple[int, ...] = ()
    augment: bool = True
    lossless_share: Share = 0.5
    crops_per_segment: Count = 6
    lines: dict[str, Weight] = msgspec.field(default_factory=lambda: {"any": 1.0})
    pool_segments: Count = 1000


class Optimiser(Settings, frozen=True):
    """The rate is multiplied by `decay` every `decay_epochs`, and falls to zero over the stage's last `cooldown`."""

    learning_rate: Positive
    kind: Literal["adam", "adamw", "muon"] = "adamw"
    betas: tuple[Share, Share] = (0.9, 0.999)
    weight_decay: Weight = 0.01
    warmup_steps: Annotated[int, Meta(ge=0)] = 0
    decay: Share = 1.0
    decay_epochs: Positive = 1.0
    cooldown: Share = 0.0
    clip_norm: Positive | None = None


class Adversary(Settings, frozen=True):
    kind: Literal["stft", "mdct"]
    channels: Count
    objective: Literal["least_squares", "hinge"]
    optimiser: Optimiser
    weight: Weight = 1.0
    feature_weight: Weight = 1.0
    batch_share: Share = 1.0
    added_band_only: bool = False


class Stage(Settings, frozen=True):
    """A stage lasts `steps`, or else `epochs`."""

    optimiser: Optimiser
    losses: dict[str, Weight]
    windows_ms: Annotated[tuple[Literal[4, 8, 16, 32, 64, 128], ...], Meta(min_length=1)] = (64, 16, 4)
    steps: Annotated[int, Meta(ge=0)] | None = None
    epochs: Weight = 0.0
    adversary: Adversary | None = None


class Recipe(Settings, frozen=True):
    model: dict[str, Any]
    data: Data
    pretrain: Stage
    adversarial: Stage
    seed: Annotated[int, Meta(ge=0)] = 0
    mixed_precision: bool = False
    ema_decay: Share = 0.998
    save_every: Count = 200
    validate_every: Count = 1000


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Read a shipped recipe or a TOML file, then apply `overrides`, each a TOML line such as `data.batch_size=4`."""
    table = _read(name, Path())
    for override in overrides:
        table = _merge(table, _parse(override.encode(), f"--set {override}"))
    return parse_settings(Recipe, table, name)


def recipe_of(model: dict[str, Any]) -> str:
    """The shipped recipe that trains a network with these settings."""
    for path in sorted(RECIPES.glob("*.toml")):
        if load_recipe(path.stem).model == model:
            return path.stem
    raise BweError("no shipped recipe trains the network in --init; name its recipe with --recipe")


def _read(name: str, folder: Path) -> dict[str, Any]:
    shipped = {path.stem: path for path in sorted(RECIPES.glob("*.toml"))}
    path = shipped.get(name, folder / name)
    if not path.is_file():
        raise BweError(f"no recipe {name!r}: give a TOML file or one of {', '.join(shipped)}")
    table = _parse(path.read_bytes(), str(path))
    base = table.pop("extends", None)
    if base is not None and base not in shipped:
        raise BweError(f"{path}: extends must be one of {', '.join(shipped)}")
    return _merge(_read(base, folder), table) if base else table


def _parse(text: bytes, where: str) -> dict[str, Any]:
    try:
        return msgspec.toml.decode(text.decode("utf-8-sig"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BweError(f"{where} is not valid UTF-8 TOML: {error}") from error


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    nested = {
        key: _merge(base[key], value)
        for key, value in changes.items()
        if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return base | changes | nested
