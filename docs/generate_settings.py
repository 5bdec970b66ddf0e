"""Writes settings.md from the table of settings: python docs/generate_settings.py"""

from pathlib import Path

from torch_xla._internal.base import settings
from torch_xla._internal.base.settings import Setting, Topic

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = """\
# Settings

<!-- Written by docs/generate_settings.py. -->

All are environment variables. Set them before the first use of the device. `python -m torch_xla.doctor` shows how each
one that is set is understood.

A flag takes `true` or `false`, `yes` or `no`, `on` or `off`, or `1` or `0`. Flags and choices may be in any case. White
space around a value is ignored, except in a path, and an empty variable counts as unset. Any other value raises a
`ValueError` that names the variable, when the setting is needed. A leading `~` in a path means the home
folder.
"""
TITLES = {
    Topic.DEVICES: "Devices",
    Topic.COMPILING: "Compiling",
    Topic.DEBUGGING: "Debugging",
    Topic.OF_OTHERS: "Shared with XLA and launchers",
}


def row(setting: Setting) -> str:
    allowed = "a flag" if setting.kind == "flag" else setting.allowed
    default = "" if setting.default is None else f"`{str(setting.default).lower().removesuffix('.0')}`"
    return f"| `{setting.name}` | {allowed[0].upper()}{allowed[1:]} | {default} | {setting.meaning} |"


def page() -> str:
    lines = [INTRODUCTION.rstrip()]
    for topic, title in TITLES.items():
        lines += [
            "",
            f"## {title}",
            "",
            "| Variable | Takes | Default | Meaning |",
            "| --- | --- | --- | --- |",
        ]
        lines += [row(setting) for setting in settings.table() if setting.topic is topic]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
