"""Records what NVRTC or nvcc made each cubin from, so that any process that loads it can build the same for the CPU."""

import contextlib
import hashlib
import json
import os
import re

from support.stub_gpu import CACHE

_INCLUDE = re.compile(r'^\s*#\s*include\s*["<](.+?)[">]', re.MULTILINE)
_INSTALLED = re.compile(r"/(nvidia|cupy|cuda[-.\d]*)/(.*/)?include\b")  # folders of CUDA's and CuPy's own headers


def find(cubin):
    """None for a cubin that NVRTC did not make on the stub, such as Triton's."""
    path = _path(cubin)
    return json.loads(path.read_text()) if path.exists() else None


def watch_bindings(nvrtc):
    programs = {}
    _after(nvrtc, "nvrtcCreateProgram", lambda got, text, *_: programs.update({int(got[1] or 0): _Program(text)}))
    _after(nvrtc, "nvrtcAddNameExpression", lambda _, one, entry: programs[int(one)].entries.append(entry))
    _after(nvrtc, "nvrtcCompileProgram", lambda _, one, count, options: programs[int(one)].read_files(options))

    def save(_, one, cubin):
        programs[int(one)].save(cubin, lambda entry: nvrtc.nvrtcGetLoweredName(one, entry)[1])

    _after(nvrtc, "nvrtcGetCUBIN", save)


def watch_cupy(nvrtc):
    programs = {}
    _after(nvrtc, "createProgram", lambda got, text, *_: programs.update({got: _Program(text)}))
    _after(nvrtc, "addNameExpression", lambda _, one, entry: programs[one].entries.append(entry))
    _after(nvrtc, "compileProgram", lambda _, one, options: programs[one].read_files(options))
    _after(nvrtc, "getCUBIN", lambda got, one: programs[one].save(got, lambda entry: nvrtc.getLoweredName(one, entry)))


def watch_nvcc(nvcc):
    def save(compiled, job, folder):
        if compiled.binary:
            symbols, cubin = nvcc.nvrtc.unpack(compiled.binary)
            macros = "".join(f"#define {name} {text}\n" for name, text in job.macros)
            program = _Program(macros + _text(dict(job.tree.files)[job.tree.main]))
            program.entries = list(job.entries)
            with contextlib.chdir(folder):
                program.read_files([*(f"-I{one or '.'}" for one in job.tree.include_folders), *job.flags])
            program.save(cubin, symbols.get)

    _after(nvcc, "_compile", save)


class _Program:
    def __init__(self, text):
        self.text, self.entries, self.files, self.folders, self.macros = _text(text), [], {}, [], []

    def read_files(self, options):
        """While they exist, and the working folder is the compiler's."""
        options = "\n".join(map(_text, options))
        self.macros = re.findall(r"^(?:-D|--define-macro=)\s*(.+)", options, re.MULTILINE)
        folders = re.findall(r"^(?:-I|--include-path=)\s*(.+)", options, re.MULTILINE)
        self.folders = [folder for folder in folders if not _INSTALLED.search(folder)]
        pending = [(".", self.text)]
        for here, text in pending:
            for name in _INCLUDE.findall(text):
                paths = (os.path.normpath(os.path.join(folder, name)) for folder in (here, *self.folders))
                if (path := next(filter(os.path.isfile, paths), None)) and path not in self.files:
                    with open(path, "rb") as file:
                        self.files[path] = _text(file.read())
                    pending.append((os.path.dirname(path), self.files[path]))

    def save(self, cubin, lowered):
        entries = {_text(lowered(entry) or ""): _text(entry) for entry in self.entries}
        path = _path(cubin)
        path.parent.mkdir(parents=True, exist_ok=True)
        (scratch := path.with_suffix(f".{os.getpid()}")).write_text(json.dumps(vars(self) | {"entries": entries}))
        scratch.replace(path)


def _path(cubin):
    # CuPy leaves off a cubin's last byte, which is zero.
    return CACHE / "sources" / f"{hashlib.sha256(bytes(cubin).rstrip(bytes(1))).hexdigest()}.json"


def _text(value):
    return value if isinstance(value, str) else value.decode(errors="replace")


def _after(module, name, note):
    original = getattr(module, name)

    def call(*arguments):
        result = original(*arguments)
        note(result, *arguments)
        return result

    setattr(module, name, call)
