"""Where the claims and fixtures are: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
_HOME = _PACKAGE if (_PACKAGE / "fixtures").is_dir() else _PACKAGE.parent

PYTEST_INI = _PACKAGE / "audit" / "pytest.ini"
CLAIMS = _HOME / "claims"
STUDIES = CLAIMS / "studies"
REFERENCE = _HOME / "fixtures" / "reference"
PUBLISHED_LEDGER = _HOME / "fixtures" / "published" / "ledger.toml"
RECIPES = _HOME / "fixtures" / "recipes"
CONTROLS_RECIPE = RECIPES / "controls.toml"
CONTROLS_RESULTS = RECIPES / "controls.json"
TASK_RECIPE = RECIPES / "tasks.toml"
TASK_RESULTS = RECIPES / "tasks.json"
TOKEN_CHARACTERS = _HOME / "fixtures" / "gpt2" / "token_characters.npy"
