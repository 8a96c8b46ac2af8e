from warptune.orchestrator.cluster.spec_bundle import _module_files


def test_modules_travel_with_or_without_an_init_file(tmp_path, monkeypatch):
    names = ["bare_pkg/sub/a.py", "usual_pkg/__init__.py", "usual_pkg/b.py", "lone_module.py"]
    for root, name in [("second", "bare_pkg/c.py"), ("second", names[0]), *(("first", name) for name in names)]:
        (tmp_path / root / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / root / name).write_text(f"# {root}")
        monkeypatch.syspath_prepend(tmp_path / root)

    files = _module_files(["bare_pkg.sub.a", "usual_pkg", "lone_module"])

    assert files == dict.fromkeys(names, b"# first") | {"bare_pkg/c.py": b"# second"}
