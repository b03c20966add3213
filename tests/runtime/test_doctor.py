"""What `doctor` says on platforms other than this one."""

import pytest
from helpers import python

from semint.runtime import backends
from semint.runtime.backends.engines import Engine


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    def become(system, machine, release=None):
        monkeypatch.setattr(backends.sys, "platform", system)
        monkeypatch.setattr(backends.platform, "machine", lambda: machine)
        monkeypatch.setattr(backends, "_JETPACK_RELEASE", tmp_path / "nv_tegra_release")
        if release:
            (tmp_path / "nv_tegra_release").write_text(f"# {release} (release), REVISION: 4.3\n")

    return become


def test_jetpack_6_keeps_its_cpu_engine_and_its_own_tensorrt(pretend):
    pretend("linux", "aarch64", "R36")
    assert "uninstall" not in backends.install_advice("cuda")
    assert backends.install_advice("tensorrt").endswith("`pip install 'cuda-bindings<13'`")


def test_a_mac_is_told_to_install_nothing_that_has_no_wheel(pretend):
    pretend("darwin", "x86_64")
    assert not any("pip" in backends.install_advice(name) for name in ("cuda", "tensorrt", "openvino"))


@pytest.mark.parametrize(
    ("system", "machine"), [("linux", "aarch64"), ("darwin", "arm64"), ("win32", "ARM64")]
)
def test_arm_is_not_told_to_install_openvino(pretend, system, machine):
    pretend(system, machine)
    assert backends.install_advice("openvino").endswith("use onnxruntime")


def test_a_server_is_told_to_replace_onnxruntime(pretend):
    pretend("linux", "x86_64")
    assert "pip uninstall -y onnxruntime" in backends.install_advice("cuda")


def test_a_folder_named_tensorrt_is_not_the_library(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    (tmp_path / "tensorrt").mkdir()
    done = python("from semint.runtime.backends.gpu import plans; print(plans.version())", cwd=tmp_path)
    assert done.stdout.startswith("tensorrt_rtx ")


def test_bf16_is_not_offered_where_openvinos_kernels_are_held_to_avx2(monkeypatch):
    pytest.importorskip("openvino")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    assert "no bf16 instructions" in Engine("openvino", "bf16").obstacle()
