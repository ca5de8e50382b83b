import pytest

from vllm_rdna_moe.runtime import gpu


@pytest.fixture(scope="session")
def hip_library(tmp_path_factory):
    pytest.importorskip("ziglang")
    from tests.runtime import stand_in

    return stand_in.build(tmp_path_factory.mktemp("hip"))


@pytest.fixture
def radeons(hip_library, monkeypatch):
    from tests.runtime import stand_in

    gpu.open_gpu.cache_clear()
    yield stand_in.Radeons(*hip_library, monkeypatch)
    gpu.open_gpu.cache_clear()


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "vllm-rdna-moe"
