"""Commands: data on stdout, one line for an error, and an honest exit status."""

import csv
import json
import shutil

import pytest
from helpers import python
from PIL import Image


def test_demo(cli, tmp_path):
    status, out, err = cli("demo", "--out", tmp_path)
    assert (status, err) == (0, "")
    assert out.count("distance") == len(list(tmp_path.glob("*.png"))) == 4
    assert "OUT OF DOMAIN" not in out


def test_sample_then_predict_covers_the_truth(cli, tmp_path):
    assert cli("sample", "road", "-n", 60, "--seed", 1, "--out", tmp_path / "s")[0] == 0
    status, out, _ = cli("predict", "road", tmp_path / "s", "--json")
    lines = list(map(json.loads, out.splitlines()))
    rows = list(csv.DictReader((tmp_path / "s" / "truth.csv").read_text().splitlines()))
    assert status == 0
    assert [line["file"] for line in lines] == [str(tmp_path / "s" / row["file"]) for row in rows]
    covered = [
        f["lower"] <= float(row[name]) <= f["upper"]
        for line, row in zip(lines, rows, strict=True)
        for name, f in line["factors"].items()
    ]
    assert 0.82 < sum(covered) / len(covered) < 0.98


def test_a_bad_file_is_reported_and_the_rest_are_done(cli, tmp_path, scenes):
    for name in ("a.png", "A.JPG", "a.panel.png"):
        Image.fromarray(scenes[0].pixels).save(tmp_path / name)
    kept = (tmp_path / "a.panel.png").read_bytes()
    Image.new("RGB", (50, 50)).save(tmp_path / "[red]\x1b.png")
    (tmp_path / "bad.png").write_text("not an image")
    (tmp_path / "notes.txt").touch()
    status, out, err = cli("predict", "road", tmp_path, tmp_path / "gone.png", "--panel", tmp_path)
    assert status == 1
    assert [line.split(": ")[0] for line in err.splitlines()] == ["error", "error"]
    assert out.count("distance") == 4
    assert "[red]\\x1b.png: OUT OF DOMAIN" in out
    assert len(list(tmp_path.glob("*.panel.png"))) == 5
    assert (tmp_path / "a.panel.png").read_bytes() == kept


def test_out_of_domain_results_are_never_given_the_guarantee(cli, tmp_path):
    Image.new("RGB", (50, 50)).save(tmp_path / "black.png")
    assert "With probability" not in cli("predict", "road", tmp_path)[1]
    assert json.loads(cli("predict", "road", tmp_path, "--json")[1])["in_domain"] is False


def test_calibrate_inspect_evaluate_and_verify(cli, tiny, tmp_path):
    out = tmp_path / "new"
    options = [
        "-n",
        "400",
        "--backend",
        "ONNXRuntime",
        "--alpha",
        "0.2",
        "--group",
        "first,metres",
        "--bound",
        "HB",
    ]
    assert cli("calibrate", tiny.folder, "--out", out, *options)[0] == 0
    promise = json.loads(cli("inspect", out, "--json")[1])["promise"]
    assert (promise["alpha"], promise["method"], promise["bound"], promise["groups"]) == (
        0.2,
        "krcps",
        "hb",
        [["first", "metres"]],
    )
    assert "at most 20%" in cli("inspect", out)[1]
    found = json.loads(cli("evaluate", out, "-n", 300, "--json")[1])
    assert (list(found["factors"]), list(found["corruptions"])) == (
        list(tiny.manifest.names),
        list(tiny.manifest.corruptions),
    )
    assert "risk before" in cli("evaluate", out, "-n", 100)[1]
    status, table, err = cli("verify", out, "-n", 200, "--budget-ms", 0)
    assert (status, table.count("FAIL"), err.count("\n")) == (1, 1, 1)


def test_bench_fails_a_missed_budget(cli, tiny):
    status, out, err = cli(
        "bench",
        tiny.folder,
        *[
            "--backend",
            "onnxruntime",
            "--precision",
            "fp32",
            "--seconds",
            "0.01",
            "-n",
            "20",
            "--budget-ms",
            "0",
        ],
    )
    assert (status, "p99" in out, "over the budget" in err) == (1, True, True)


def test_doctor_explains_and_spots_the_package_clash(cli, tmp_path, monkeypatch):
    status, out, _ = cli("doctor", "--json")
    engines = {entry["engine"]: entry for entry in json.loads(out)["engines"]}
    assert status == 0
    assert engines["onnxruntime fp32"]["works"]
    assert all(entry["detail"] for entry in engines.values())
    for name in ("onnxruntime", "onnxruntime_gpu"):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info" / "METADATA").write_text(f"Name: {name}")
    monkeypatch.syspath_prepend(tmp_path)
    status, _, err = cli("doctor")
    assert (status, "pip uninstall" in err) == (1, True)


@pytest.mark.parametrize(
    "command",
    [
        "predict nowhere a.png",
        "predict road .",
        "predict road a.png --backend gpu",
        "sample road --out s --corruption fog",
        "calibrate road",
        "calibrate road --out c --alpha 7",
        "calibrate road --out c --data .",
        "evaluate road -n 99999999",
        "train nothing --out r",
        "train faces --out r --generator missing.pkl --set encoder.identity=0",
        "export . --out b",
        "discover missing.pkl --out d",
        "experiment nothing",
        "demo --out /dev/null/x",
    ],
)
def test_an_error_is_one_line(cli, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = cli(*command.split())
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith("error: ")


def test_device_commands_need_no_training_library_and_others_name_the_extra(tiny, tmp_path):
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["torch", "onnx", "matplotlib"]))
        from semint.cli import main
        main()
    """
    shutil.copytree(tiny.folder, tmp_path / "b")
    python(code, "calibrate", "b", "-n", 50, "--backend", "onnxruntime", cwd=tmp_path)
    python(code, "verify", "b", "-n", 50, "--budget-ms", 1e6, cwd=tmp_path)
    assert "'.[train]'" in python(code, "train", "road", "--out", "r", check=False, cwd=tmp_path).stderr
