from mlserver_llm.protocols import registry


def test_the_newest_version_answers_in_whatever_order_they_loaded(monkeypatch):
    monkeypatch.setattr(registry, "_loaded", [])
    for version, expected in [("9", "9"), ("10", "10"), ("2", "10"), (None, None), ("11", None)]:
        registry.add("m", version, f"version {version}")
        assert registry.models() == {"m": f"version {expected}"}
