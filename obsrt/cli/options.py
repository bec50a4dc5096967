"""Flags for the settings, shared by the commands."""

import argparse
from collections.abc import Iterable, Sequence
from typing import Any

from obsrt.base.config import CONFIG_VARIABLE, load_settings
from obsrt.base.settings import DECLARATIONS, Settings
from obsrt.base.text import nearest


class Parser(argparse.ArgumentParser):
    """Names the nearest flag for an unknown one, and takes no abbreviations."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown and unknown[0].startswith("-"):
            flag = unknown[0].partition("=")[0]
            meant = nearest(flag, self._option_string_actions)
            self.error(f"there is no option {flag}. Did you mean {meant}?")
        return parsed, unknown


def add_settings(parser: argparse.ArgumentParser, names: Iterable[str] = DECLARATIONS) -> None:
    parser.add_argument(
        "--config", metavar="FILE", help=f"A YAML file of settings, or set {CONFIG_VARIABLE}."
    )
    for name in names:
        setting = DECLARATIONS[name]
        parser.add_argument(setting.flag, metavar=setting.metavar, help=setting.help)


def settings_from(args: argparse.Namespace, **defaults: object) -> Settings:
    given = {k: v for k, v in vars(args).items() if k in DECLARATIONS and v is not None}
    return load_settings(given, args.config, defaults)
