import ctypes
import os
import random
import subprocess
import sys
from pathlib import Path

import dateutil
import numpy as np
import pytest

import warptune as wt
from warptune.tasks.builder import data, fingerprint
from warptune.tasks.builder.builds import make_build
from warptune.tasks.builder.fingerprint import Fingerprint
from warptune.tasks.core.errors import SpecWarning


@pytest.fixture
def fingerprint_of(tmp_path_factory):
    """The digest of `f` in a spec with these neighbours, each time in a new folder."""

    def load(text, files=None):
        folder = tmp_path_factory.mktemp("spec")
        for name, content in {"spec.py": "import functools, numpy as np\n" + text, **(files or {})}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode())
        spec, before = folder / "spec.py", set(sys.modules)
        scope = {"__name__": "spec_under_test", "__file__": str(spec)}
        sys.path.append(str(folder))
        try:
            exec(compile(spec.read_bytes(), str(spec), "exec"), scope)
            return Fingerprint(scope["f"]).digest
        finally:
            sys.path.remove(str(folder))
            for name in set(sys.modules) - before:
                if name.startswith("near"):
                    del sys.modules[name]

    return load


def either(text, side):
    """`«a|b»` is a on one side and b on the other."""
    before, _, rest = text.partition("«")
    choice, _, after = rest.partition("»")
    return before + choice.split("|")[side] + after if choice else text


def digests(fingerprint_of, case, sides):
    text, files = (case, {}) if isinstance(case, str) else case
    return [fingerprint_of(either(text, n), {name: either(one, n) for name, one in files.items()}) for n in sides]


HERE = "import pathlib\nHERE = pathlib.Path(__file__).parent\n"
HELPER = "def h(x): return x + «1|2»"
CHANGES = {
    "lambda on a shared line": "g, f = lambda x: x + 1, lambda x: x + «1|2»",
    "constant lambda": "g, f = lambda: 1, lambda: «1|2»",
    "inner lambda": "f = (lambda: lambda x: x * «1|2»)()",
    "closure": "def make(k): return lambda x: x * k\nf = make(«1|2»)",
    "default": "def f(x, *, k=«1|2»): return x * k",
    "parameter order": "def f(«a, b|b, a»): return a - b",
    "helper": HELPER + "\ndef f(x): return [h(y) for y in x]",
    "recursion": "def h(x): return f(x - «1|2»)\ndef f(x): return h(x)",
    "global": "K = «1|1.0»\nf = lambda: K",
    "long array": "K = np.zeros(9999); K[5000] = «1|2»\nf = lambda: K",
    "dtype": "K = np.«float32|int32»\nf = lambda: K",
    "fraction": "from fractions import Fraction\nK = Fraction(«10000000001|10000000003», 7)\nf = lambda: K",
    "alias of one of two": "a, b = lambda: 1, lambda: 2\nuse = «a|b»\nf = lambda: (a, b, use)",
    "method of a ufunc": "use = np.«add|maximum».reduce\nf = lambda x: use(x)",
    "same name elsewhere": "from «math|numpy» import sqrt\nf = lambda x: sqrt(x)",
    "class": "class B:\n  def h(self): return «1|2»\nclass A(B): pass\nf = lambda: A().h()",
    "static method": "class A:\n  @staticmethod\n  def h(): return «1|2»\nf = lambda: A.h()",
    "cached property": "class A:\n  @functools.cached_property\n  def h(self): return «1|2»\nf = lambda: A().h",
    "instance": "class A:\n  def __call__(self): return self.k\nf = A(); f.k = «1|2»",
    "dict-like instance": "class A:\n  def __getattr__(s, n): return {}[n]\na = A(); a.k = «1|2»\nf = lambda: a.k",
    "function attribute": "def f(): return f.k\nf.k = «1|2»",
    "partial": "f = functools.partial(lambda x, k: x * k, k=«1|2»)",
    "decorator": "def d(k): return lambda h: functools.wraps(h)(lambda: h() * k)\n@d(«1|2»)\ndef f(): return 1",
    "cached": "@functools.cache\n" + HELPER + "\nf = lambda: h(1)",
    "vectorized": HELPER + "\nv = np.vectorize(h)\nf = lambda x: v(x)",
    "library object with code": "import argparse\nk = argparse.Namespace(code='«a|b»0123456789')\nf = lambda: k()",
    "picked from globals": HELPER + "\nf = lambda name: globals()[name](1)",
    "no source": "f = eval('lambda: «1|2»')",
    "values of a dict": "P = {'t': [1, «2|4»]}\nf = lambda: max(P['t'])",
    "values by key": "P = {'t': «2|4»}\nf = lambda: [P[name] for name in P]",
    "keys of a dict": "P = {'«t|u»': 1}\nf = lambda: list(P)",
    "sparse matrix": "import scipy.sparse as s\nK = s.random(50, 50, 0.1, 'csr', random_state=«1|2»)\nf = lambda: K",
    "sparse dict": "import scipy.sparse as s\nK = s.dok_array((9, 9)); K[2, 3] = «1|2»\nf = lambda: K",
    "archive": HERE + "np.savez(HERE / 'x.npz', a=«1|2»); K = np.load(HERE / 'x.npz')\nf = lambda: K['a']",
    "data file": (HERE + "f = lambda: np.load(HERE / 'x.npy')", {"x.npy": "«1|2»"}),
    "data frame": "import pandas\nK = pandas.DataFrame({'code': ['a'] * 999}); K.iloc[500] = '«b|c»'\nf = lambda: K",
    "Arrow table": "import pyarrow\nK = pyarrow.table({'a': [0] * 500 + [«1|2»] + [0] * 500})\nf = lambda: K",
    "NumPy generator": "draw = np.random.default_rng(«1|2»).random\nf = lambda: draw()",
    "RandomState": "R = np.random.RandomState(«1|2»)\nf = lambda: R",
    "draws at the top": "R = np.random.default_rng(1); R.random(«1|2»)\nf = lambda: R",
    "random.Random": "import random\nR = random.Random(«1|2»)\nf = lambda: R",
    "distribution": "import scipy.stats\nK = scipy.stats.norm(«1|2»)\nf = lambda: K",
    "tree": "import scipy.spatial\nK = scipy.spatial.KDTree([[0, 0], [1, «1|2»]])\nf = lambda: K",
    "file": (HERE + "K = HERE / 'x'\nf = lambda: K.read_text()", {"x": "«1|2»"}),
    "file in a dict": (HERE + "K = {1: HERE / 'x'}\nf = lambda n: K[n]", {"x": "«1|2»"}),
    "file beside the spec": (HERE + "f = lambda: open(HERE / 'a' / 'x')", {"a/x": "«1|2»"}),
    "folder": (HERE + "f = lambda n: open(HERE / 'a' / n)", {"a/b/x": "«1|2»"}),
    "open file": (HERE + "K = open(HERE / 'x'); K.close()\nf = lambda: K", {"x": "«1|2»"}),
    "sibling": ("import near\nf = lambda: near.h(1)", {"near.py": HELPER}),
    "sibling by name": ("import near\nf = lambda name: getattr(near, name)(near.K)", {"near.py": "K = 1\n" + HELPER}),
    "sibling as a value": ("import near\nf = functools.partial(lambda m: m.h(1), near)", {"near.py": HELPER}),
    "folder with no __init__": ("import near.a\nf = lambda: near.a.h(1)", {"near/a.py": HELPER}),
    "name used twice": (
        "import near.a\nf = lambda: near.a.h(1)",
        {"near/__init__.py": "h = 0", "near/a.py": "import near\n" + HELPER},
    ),
    "late import": ("def f():\n  from near.a import h", {"near/a.py": HELPER}),
    "late import's import": ("def f():\n  import near", {"near.py": "import near2", "near2.py": HELPER}),
    "late relative import": (
        "from near.a import f",
        {"near/__init__.py": "", "near/a.py": "def f():\n  from .b import h", "near/b.py": HELPER},
    ),
}
NO_CHANGES = {
    "comments and layout": "«def f(x): return (x+1)|# new\n\ndef f(x: int) -> int:\n  '''Adds.'''\n  return x + 1»",
    "line ends": "def f(x):«\n|\r\n»  return x",
    "neighbour on the line": "g, f = lambda x: x + «1|222», lambda x: x + 1",
    "unused helper": HELPER + "\nf = lambda: 1",
    "own folder": "import pathlib\nHERE = pathlib.Path(__file__).parent / 'data'\nf = lambda: HERE",
    "generator": "R = np.random.default_rng(0)\ndraw = R.random\nf = lambda: (R, draw)",
    "global generator": "from numpy.random import rand\nrand()\nf = lambda: rand()",
    "SciPy's cache": "import scipy.sparse as s\nK = s.csr_array(np.eye(3)); «K|K.has_sorted_indices»\nf = lambda: K",
    "another file beside the spec": (HERE + "f = lambda: open(HERE / 'x')", {"x": "1", "y": "«1|2»"}),
    "output": (HERE + "K = HERE / 'x'\nf = lambda: K.open('a')", {"x": "«1|2»"}),
    "output named in the function": ("f = lambda: np.save('x.npy', 1)", {"x.npy": "«1|2»"}),
    "cache": (HERE + "K = HERE / 'c'\nf = lambda n: (np.load(K / n), np.save(str(K / n), 1))", {"c/x": "«1|2»"}),
    "perf-db in a folder": (HERE + "f = lambda: HERE / 'a'", {"a/x": "", "a/db/warptune-format-1": "«1|2»"}),
    "parameter names": "P = {'t': [1«|, 2»]}\nf = lambda g, c: ({n: c[n] for n in P}, len(P), 't' in P, P.keys())",
    "another entry": "S = {'eps': 1, 'shapes': [1«|, 2»]}\nf = lambda: S['eps']",
    "unused in a sibling": ("import near\nf = lambda: near.K", {"near.py": "K = 1\n" + HELPER}),
    "sibling with a BOM": ("from near import f", {"near.py": "«|\ufeff»f = lambda: 'é'"}),
    "comment in a late import": ("def f():\n  import near", {"near.py": "K = 1«|  # one»"}),
}


@pytest.mark.parametrize("case", CHANGES.values(), ids=CHANGES)
@pytest.mark.filterwarnings("error::warptune.tasks.core.errors.SpecWarning")
def test_a_change_is_seen_and_a_move_is_not(fingerprint_of, case):
    first, moved, changed = digests(fingerprint_of, case, (0, 0, 1))
    assert first == moved != changed


@pytest.mark.parametrize("case", NO_CHANGES.values(), ids=NO_CHANGES)
@pytest.mark.filterwarnings("error::warptune.tasks.core.errors.SpecWarning")
def test_what_has_no_effect_is_not_seen(fingerprint_of, case):
    first, second = digests(fingerprint_of, case, (0, 1))
    assert first == second


UNTRACKED = {
    "has no seed": "R = np.random.default_rng()\nf = lambda: R",
    "working folder": (HERE + "f = lambda n: HERE / n", {}),
    "folder for output": (HERE + "K = HERE / 'build'\nf = lambda: K", {"build/x": "«1|2»"}),
    "is over 0 MiB": (HERE + "K = HERE / 'x'\nf = lambda: K", {"x": "«1|2»" * 101}),
    "cannot be read": "import pyarrow\nK = pyarrow.BufferReader(b'«1|2»')\nf = lambda: K",
}


@pytest.mark.parametrize("message", UNTRACKED)
def test_data_that_cannot_be_tracked_is_reported(fingerprint_of, monkeypatch, message):
    monkeypatch.setattr(data, "MAX_BYTES", 100)
    with pytest.warns(SpecWarning, match=f"cannot track.*{message}.*--retune"):
        first, second = digests(fingerprint_of, UNTRACKED[message], (0, 1))
    assert first == second or message == "working folder"  # a folder's name counts


@pytest.mark.parametrize(
    "text",
    [
        "K = str(HERE / 'x.npy')\nf = lambda: np.load(K)",
        "K = {8: ['x.npy']}\nf = lambda n: np.load(K[n][0])",
        "f = functools.partial(np.load, str(HERE / 'x.npy'))",
        "f = lambda: np.load('x.npy')",
        "f = lambda: np.load(pathlib.Path(__file__).parent / 'x.npy')",
    ],
)
def test_a_path_that_is_text_is_reported(fingerprint_of, text):
    with pytest.warns(SpecWarning, match="x.npy, whose path is text"):
        fingerprint_of(HERE + text, {"x.npy": ""})


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_that_advances_keeps_its_hash(make):
    generator = make(1)
    before = Fingerprint(generator).digest
    generator.random()
    assert Fingerprint(generator).digest == before == Fingerprint(make(1)).digest


@pytest.mark.slow
def test_tensors_count_by_content():
    torch = pytest.importorskip("torch")

    def things(value):
        dense = torch.zeros(99, 99)
        dense[50, 51] = value
        layer = torch.nn.Linear(99, 99, bias=False)
        layer.weight.data = dense
        views = dense, dense.T, dense.bfloat16(), dense[:, 51], dense[50, 51], dense.to_sparse(), dense.to_sparse_csr()
        return [Fingerprint(one).digest for one in (*views, layer, torch.Generator().manual_seed(value))]

    assert things(1) == things(1)
    assert len({*things(1), *things(2)}) == 2 * len(things(1))


def test_a_librarys_version_counts_under_its_distributions_name():
    call = wt.Python(name="load", call=lambda g, c: dateutil.__name__ and np.zeros(1))
    operation = wt.Operation(
        name="o", fields={}, arguments=lambda g, rng: {}, reference=lambda g, a: {}, solvers=[call]
    )
    toolchain = make_build(operation, call, wt.Device("cpu", "x", "y", 2)).toolchain
    assert toolchain == f"python-dateutil {dateutil.__version__}, numpy {np.__version__}"


def test_a_shared_library_of_ones_own_counts_by_content(tmp_path):
    def digest(folder, value):
        path = tmp_path / folder / "own.so"
        path.parent.mkdir()
        source = f"int h(void) {{ return {value}; }}"
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", path], input=source, text=True, check=True)
        return Fingerprint(ctypes.CDLL(str(path))).digest

    assert digest("a", 1) == digest("b", 1) != digest("c", 2)


PORTABLE = """
import functools, sys, types
for name, folder in (("warptune", []), ("warptune.tasks", [sys.argv[1]])):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = folder
from warptune.tasks.builder.fingerprint import Fingerprint
NAMES = {"a", "b", "c", "d"}
class Scale:
    k = 2
    def __call__(self, x): return self.k * x
def helper(g, *rest, k=3):
    for a, b in zip(g, rest):
        yield f"{a['x']!r:>{k}} {b}" if a in {"p", "q", "r"} else [y for y in b if y in NAMES]
one, two = lambda: 5, lambda g, c: (functools.partial(helper, k=1)(g), Scale()(c), lambda: one)
print(Fingerprint(one, two).digest)
"""


def test_hash_seeds_and_python_versions_do_not_count(tmp_path):
    (tmp_path / "spec.py").write_text(PORTABLE)
    pythons = [sys.executable, sys.executable, *Path.home().glob(".pyenv/versions/3.1[1-9].*/bin/python")]
    printed = {
        subprocess.check_output(
            [python, "-B", tmp_path / "spec.py", Path(fingerprint.__file__).parents[1]],
            env=os.environ | {"PYTHONHASHSEED": str(seed)},
        )
        for seed, python in enumerate(pythons)
    }
    assert len(printed) == 1
