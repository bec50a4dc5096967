import contextlib

import pytest
from hypothesis import given, settings, strategies

from obsrt import ConfigError
from obsrt.base.config import MAX_FILE_BYTES, load_settings
from obsrt.base.settings import DECLARATIONS

CLEAN = "policy: warn\nport: 1234\nbuckets: [0.001, 1]\n"


@pytest.fixture
def load(tmp_path):
    def load(content, **given):
        path = tmp_path / "obsrt.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(given, path)

    return load


def test_arguments_beat_variables_which_beat_the_file(load, monkeypatch):
    monkeypatch.setenv("OBSRT_POLICY", "silent")
    monkeypatch.setenv("OBSRT_PORT", "2")
    loaded = load(CLEAN, port=3)
    assert (loaded.port, loaded.policy, loaded.buckets) == (3, "silent", (0.001, 1))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.upper(),
        "---\n# comment\npolicy: ' warn'\nport: '1234'\nbuckets:\n- 1e-3\n- 1\nhost: null",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\npolcy: warn", r"yaml:2: there is no setting 'polcy'. Did you mean 'policy'\?"),
        ("policy: wran", r"Did you mean 'warn'\?"),
        ("port: 70000", "from 1 to 65535"),
        ("port: 1\nport: 2", "already set on line 1"),
        ("buckets: [2, 1]", "must increase"),
        (f"buckets: {list(range(1, 17))}", "1 to 15 bounds"),
        ("policy: [warn]", "plain value"),
        ("report: on", "report cannot be 'on': it is no switch"),
        ("cache_dir: off", "write ./off"),
        ("policy=warn", "key: value"),
        ("policy: 'warn", "not valid YAML"),
        ("[" * 5000, "nested too deeply"),
        ("#" * (MAX_FILE_BYTES + 1), "over 64 KiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_gets_an_error_that_names_the_cause(load, content, message):
    with pytest.raises(ConfigError, match=message):
        load(content)


@pytest.mark.parametrize("word", ["off", "No", "false", "none"])
def test_what_takes_a_name_can_be_turned_off(load, word):
    names = "report metrics_file push_url token_file tls_cert tls_key plugins labels simulate_gpus"
    assert load("".join(f"{name}: {word}\n" for name in names.split())) == load("")
    assert load("report: run.json", report=False).report is None
    assert load(f"report: ./{word}").report.endswith(f"/{word}")


def test_a_misspelled_variable_or_argument_is_named(monkeypatch):
    with pytest.raises(ConfigError, match="Did you mean 'simulate_gpus'"):
        load_settings({"simulate_gpu": 1})
    monkeypatch.setenv("OBSRT_POLCY", "warn")
    with pytest.raises(ConfigError, match="Did you mean OBSRT_POLICY"):
        load_settings({})


@settings(derandomize=True, database=None, max_examples=300)
@given(strategies.sampled_from(list(DECLARATIONS)), strategies.text())
def test_any_value_is_read_or_refused_with_a_config_error(name, text):
    with contextlib.suppress(ConfigError):
        assert getattr(load_settings({name: text}), name) == DECLARATIONS[name].parse(text.strip())
