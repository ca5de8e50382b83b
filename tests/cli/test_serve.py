"""Reading recipes, and `rdna-moe serve`."""

import re
import shlex
import socket
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

from tools.rehearsal import models
from vllm_rdna_moe import settings
from vllm_rdna_moe.cli.main import app
from vllm_rdna_moe.serve import flags, recipe
from vllm_rdna_moe.serve.console import UserError
from vllm_rdna_moe.toolchain import bundled

SAMPLE = Path(__file__).parent / "samples/recipe-v1.env"
ARGUMENTS = (
    *("--max-model-len", "4096", "--enforce-eager", "--no-enable-prefix-caching"),
    *("--compilation-config", '{"cudagraph_capture_sizes": [1, 2]}'),
)
LAUNCH = recipe.Launch("org/model", ARGUMENTS, {"GPU_MAX_HW_QUEUES": "4", "VLLM_RDNA2_MOE_FP32_ACCUM": "0"})


def load(tmp_path, data):
    (tmp_path / "mine.env").write_bytes(data if isinstance(data, bytes) else data.encode())
    return recipe.load(str(tmp_path / "mine.env"))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text.partition("\n")[2].rstrip(),
        lambda text: text.replace("\n", " \t\n\n  ").replace("=4096", " = 4096").replace("true", "True"),
    ],
    ids=["clean", "notepad", "mark-before-a-name", "loose"],
)
def test_a_version_1_recipe_however_it_was_saved(tmp_path, save):
    assert load(tmp_path, save(SAMPLE.read_text())).launch({}) == LAUNCH


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dtype float16", "expected NAME=value"),
        ("GPU_MAX_HW_QUEUES", "expected NAME=value"),
        ("set GPU_MAX_HW_QUEUES=4", "expected NAME=value"),
        ("A='open\nB=1\nC=it'", "the quote that opens the value of A is not closed"),
        ('A="open', "with any quotes closed"),
        ("$env:A=1", "is not a variable's name"),
        ("VLLM_RDNA2_MOE_FP32_ACUM=0", "did you mean VLLM_RDNA2_MOE_FP32_ACCUM?"),
        ("VLLM_RDNA2_MOE=1", "did you mean VLLM_RDNA_MOE?"),
        ("vllm_rdna_moe=1", "did you mean VLLM_RDNA_MOE?"),
        ("SERVE_MODLE=x", "did you mean SERVE_MODEL?"),
        ("serve_dtype=float16", "did you mean SERVE_DTYPE?"),
        ("VLLM_RDNA2_MOE_FP32_ACCUM=cas", "is not understood"),
        ("SERVE_ENFORCE_EAGER=maybe", "--enforce-eager is a switch: use true or false, not '***'"),  # Not listed.
        ("SERVE_DTYPE=\u201cfloat16\u201d", "is in curly quotes"),
        ("SERVE_HF_OVERRIDES='{\u201ca\u201d: 1}'", "at left double quotation mark"),
        ("SERVE_HF_OVERRIDES='{\"a\": 1'", "is not JSON: expecting ',' delimiter, at its end"),
        ("RECIPE_VERSION=2", "reads recipe format 1, not '2'"),
        ("# caf\xe9".encode("cp1252"), "save the file as UTF-8"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, message):
    data = b"# Mine.\r\nSERVE_MODEL=m\r\n\r\n\r\n" + (line if isinstance(line, bytes) else line.encode()) + b"\r\n"
    with pytest.raises(UserError, match=rf"mine\.env, line 5: .*{re.escape(message)}"):
        load(tmp_path, data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "names no model"),
        ("SERVE_MODEL=m".encode("utf-16"), "save the file as UTF-8"),
        (b"#" * 2**21, "over 1 MiB"),
    ],
    ids=["empty", "utf-16", "huge"],
)
def test_a_file_that_is_no_recipe(tmp_path, data, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, data)


def test_the_environment_wins_over_the_file_and_arguments_over_both():
    environment = {"GPU_MAX_HW_QUEUES": "2", "SERVE_MODEL": "/models/m", "SERVE_MAX_MODEL_LEN": "1", "SERVE_OTHER": "x"}
    launch = recipe.load(str(SAMPLE)).launch(environment, ["--max_model_len=2", "--no-enforce-eager"])

    assert launch.model == "/models/m" and launch.variables["GPU_MAX_HW_QUEUES"] == "2"
    assert launch.arguments == (*ARGUMENTS[3:], "--max_model_len=2", "--no-enforce-eager")
    assert launch.option("--max-model-len") == "2"


def test_a_contradiction_between_file_and_environment_is_refused():
    with pytest.raises(settings.SettingError, match="repeatable"):
        recipe.load(str(SAMPLE)).launch({"VLLM_BATCH_INVARIANT": "1"})


def test_serve_without_a_card_is_one_line(shell):
    done = shell.run("serve", "qwen3-30b", "--port", "0", FAKE_CARD="")
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and shell.started() == []
    assert "`rdna-moe doctor`" in done.stderr and "VLLM_RDNA_MOE_EMULATE=gfx1030" in done.stderr


def test_serve_becomes_vllm_and_no_shell_sees_a_value(shell):
    text = "$(touch made); `touch made` ${HOME} * C:\\new"
    (shell.folder / "odd.env").write_text(f"SERVE_MODEL=my model\nSERVE_CHAT_TEMPLATE={text}\nODD={text}\n")
    typed = ["-tp", "2", "--host=127.0.0.1", "--port=0"]
    process = shell.start("serve", *typed[:2], "odd.env", *typed[2:], FAKE_CARD="V620", FAKE_CARDS="2")

    assert shell.finish(process).returncode == 0
    (server,) = shell.started("server")
    assert server["pid"] == process.pid
    assert server["argv"] == ["serve", "my model", "--chat-template", text, *typed]
    assert (server["environment"]["ODD"], server["environment"]["NCCL_PROTO"]) == (text, "Simple")
    assert not (shell.folder / "made").exists()


def test_a_dry_run_prints_the_environment_and_command(shell):
    variables = {"GPU_MAX_HW_QUEUES": "2 or 4", "VLLM_RDNA_MOE_EMULATED": "1", "FAKE_CARD": ""}
    done = shell.run("serve", "--port", "9", SAMPLE, "--dry-run", **variables)

    assert [shlex.split(line) for line in done.stdout.splitlines()] == [
        ["export", "GPU_MAX_HW_QUEUES=2 or 4"],
        ["export", "VLLM_RDNA2_MOE_FP32_ACCUM=0"],
        ["vllm", "serve", "org/model", *ARGUMENTS, "--port", "9"],
    ]
    assert "did you mean VLLM_RDNA_MOE_EMULATE?" in done.stderr
    assert "GPU_MAX_HW_QUEUES comes from your environment" in done.stderr
    assert shell.started() == []


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ("qwen3", {}, "qwen3 is neither a file nor one of the recipes demo, "),
        ("qwen3-30b", {settings.FP32_ACCUM: "cas"}, f"{settings.FP32_ACCUM}='cas' is not understood"),
        ("qwen3-30b -c 65536", {}, "-c is a flag of llama.cpp's: use --max-model-len N"),
        ("qwen3-30b --dryrun", {}, "vLLM has no --dryrun; did you mean --dry-run?"),
        ("qwen3-30b --dry-run --tool-call-parser hermez", {}, "--tool-call-parser has no hermez; did you mean hermes"),
        ("typo.env --dry-run", {}, "typo.env, line 2: vLLM has no --max-modl-len; did you mean --max-model-len?"),
    ],
)
def test_a_mistake_is_one_line(shell, arguments, variables, message):
    (shell.folder / "typo.env").write_text("SERVE_MODEL=org/tiny\nSERVE_MAX_MODL_LEN=4096\n")
    done = shell.run("serve", *arguments.split(), **variables)
    assert done.returncode == 1 and done.stderr.startswith(f"rdna-moe: {message}") and done.stderr.count("\n") == 1


def test_a_taken_port_is_one_line_before_any_fitting(shell):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        done = shell.run("serve", "qwen3-30b", "--port", port, FAKE_CARD="V620")
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and shell.started() == []
    assert f"cannot listen on port {port}: address already in use" in done.stderr


@pytest.mark.parametrize("command", ["serve --port 0", "ab", "profile", "quality"])
def test_no_command_starts_a_recipe_that_does_not_fit(shell, command):
    done = shell.run(*command.split(), "qwen3-30b", FAKE_CARD="V620", FAKE_WEIGHT_GIB="60")
    assert done.returncode == 1 and shell.started() == []
    assert re.search(r"does not fit the host's memory: it keeps 59.0 GiB there, .* and 16.0 GiB are avail", done.stderr)
    assert "Without the expert cache, its weights take 60.0 GiB" in done.stderr


@pytest.mark.parametrize(
    ("line", "ours", "for_vllm"),
    [
        ("serve --port 8100 qwen3-30b", {}, "--port 8100"),
        ("serve --enforce-eager qwen3-30b --dry-run -O3", {"dry_run": True}, "--enforce-eager -O3"),
        ("serve --served-model-name a b qwen3-30b", {}, "--served-model-name a b"),
        (
            "serve qwen3-30b --served-model-name a b --max-model-len -1",
            {},
            "--served-model-name a b --max-model-len -1",
        ),
        ("serve --max_num_seqs=2 qwen3-30b --no-enable-prefix-c", {}, "--max_num_seqs=2 --no-enable-prefix-c"),
        ("serve --port 8100 -m qwen3-30b", {}, "--port 8100"),
        ("serve --hf-repo=qwen3-30b --port 8100", {}, "--port 8100"),
        ("doctor qwen3-30b --max-model-len 8192 --json", {"as_json": True}, "--max-model-len 8192"),
        ("ab -tp 2 --port 9 qwen3-30b --repeats=2", {"port": 9, "repeats": 2}, "-tp 2"),
        ("profile qwen3-30b -cc.cudagraph_mode NONE", {"output": None}, "-cc.cudagraph_mode NONE"),
    ],
)
def test_the_name_our_options_and_vllms_flags_come_in_any_order(line, ours, for_vllm):
    name, *arguments = line.split()
    context = typer.main.get_command(app).commands[name].make_context(name, arguments)
    assert context.params["model" if name == "doctor" else "name"] == "qwen3-30b"
    assert ours.items() <= context.params.items() and context.args == for_vllm.split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m -ngl 99", "-ngl is a flag of llama.cpp's: leave it out"),
        ("--jinja m", "--jinja is a flag of llama.cpp's: leave it out"),
        ("-m m.gguf --mmproj p.gguf", "images need the original checkpoint"),
        ("-m m.gguf -t 4 -c 8192 --mlock", "-t, --mlock are flags of llama.cpp's: leave it out. For -c: use --max-mo"),
        ("m -hf org/m:Q8_0", "a word too many after -hf"),
        ("m -np 4", "use --max-num-seqs N"),
        ("m --ctx-size=8192", "use --max-model-len N"),
        ("m --temp 0.7", "--override-generation-config"),
        ("m --max-modl-len 1", "vLLM has no --max-modl-len; did you mean --max-model-len?"),
        ("m --max-num 1", "vLLM has no --max-num"),
        ("m --enforce-eager true", "a word too many after --enforce-eager"),
    ],
)
def test_a_flag_that_vllm_lacks_is_named_with_our_spelling(arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        flags.split_name(arguments.split())


def test_no_flag_of_llama_cpp_that_we_explain_is_also_vllms():
    assert not {each for theirs in flags._LLAMA_CPP for each in theirs.split()} & flags.table().names.keys()


def test_a_parser_from_a_plugin_may_have_any_name():
    flags.check(flags.parse(["--tool-call-parser", "mine", "--tool-parser-plugin", "mine.py"]))
    with pytest.raises(UserError, match="--reasoning-parser has no mine"):
        flags.check(flags.parse(["--reasoning-parser", "mine", "--tool-parser-plugin", "mine.py"]))


def test_the_help_lists_serving_and_then_measuring():
    words = re.findall(r"^\W{1,3}([\w-]+)", CliRunner().invoke(app, ["--help"]).stdout, re.MULTILINE)
    serving, measuring = words.index("Serving"), words.index("Measuring")
    assert words[serving + 1 : measuring] == ["serve", "doctor", "recipes", "demo"]
    assert set(words[measuring + 1 :]) == {"report", "ab", "ab-report", "profile", "quality", "bench", "cost"}


@pytest.mark.parametrize("name", recipe.bundled_names())
def test_a_bundled_recipe_says_whether_it_ran_and_leaves_the_epilogue_alone(name):
    text = (bundled.RECIPES / f"{name}.env").read_text()
    assert re.search("^# Status: (not )?run", text, re.MULTILINE)
    assert not re.search(r"\n\n[A-Z]", text), "a setting without a reason"
    written = recipe.load(str(bundled.RECIPES / f"{name}.env"))  # As a file, every line of it is checked.
    flags.check(flags.parse(written.launch({}).arguments))
    assert settings.FP32_ACCUM not in written.values


@pytest.mark.parametrize("name", models.OF_RECIPE)
def test_no_recipe_changes_its_checkpoints_dtype(name):
    stored = models.OF_RECIPE[name]["dtype"]
    assert recipe.load(name).launch({}).option("--dtype") in (None, stored)


def test_recipes_lists_the_bundled_ones_and_copies_one_without_overwriting(shell):
    listed = shell.run("recipes").stdout
    assert re.findall(r"^\S+", listed, re.MULTILINE) == recipe.bundled_names()
    assert "Qwen3-30B-A3B on one Radeon" in listed and "Qwen/Qwen3-30B-A3B-GPTQ-Int4" in listed

    assert "rdna-moe serve qwen3-30b.env" in shell.run("recipes", "Qwen3-30B").stdout
    assert (shell.folder / "qwen3-30b.env").read_bytes() == (bundled.RECIPES / "qwen3-30b.env").read_bytes()
    again = shell.run("recipes", "qwen3-30b", "tiny.env")
    assert again.returncode == 1 and "tiny.env exists already" in again.stderr
    assert (shell.folder / "tiny.env").read_text() == "SERVE_MODEL=org/tiny\n"
