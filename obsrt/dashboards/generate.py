"""Writes the generated files of a checkout: python -m obsrt.dashboards.generate"""

from pathlib import Path

from obsrt.dashboards import overview

BOARDS = [overview.BOARD]


def generated_files() -> dict[str, str]:
    """Each file's text, by its path in the repository."""
    return {f"dashboards/{board.name}.json": board.render(BOARDS) for board in BOARDS}


if __name__ == "__main__":
    for name, text in generated_files().items():
        Path(name).write_text(text)
        print(name)
