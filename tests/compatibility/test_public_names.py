"""Every name, parameter, command, flag and route of a release is still there."""

import re
import shutil
import subprocess
from importlib.util import find_spec

import httpx
import pytest

from ..helpers import ROOT, missing, needs_program
from .releases import CURRENT

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# Only the library calls these constructors.
HANDLES = {"Table", "DenseTable", "SparseTable", "TensorTable", "GlobalStep", "Barrier"}
HANDLES |= {"Batch", "Communicator", "Parameters", "Cluster"}
# These take what the tables' methods take, whether or not they spell it out.
FORWARDED = {f"Batch.{method}": method for method in ("pull", "push", "assign")}
FORWARDED |= {"Parameters.pull": "pull", "Parameters.prefetch": "pull", "Parameters.push": "push"}
# The first release's schemas leave these out of `required`, so its server is asked instead.
TAGS = ("kind", "type")


def surfaces(release, what):
    running = [(version, version.launch("surface.py", what)) for version in (release, CURRENT)]
    return [version.answer(process) for version, process in running]


def broken_calls(old, new):
    """How a call that fitted the old parameters could fail, or mean something else."""
    by_name = {each["name"]: each for each in new}
    for position, was in enumerate(old):
        if was["kind"].startswith("VAR_"):
            continue
        now = by_name.get(was["name"])
        if was["kind"] == "POSITIONAL_ONLY" and position < len(new):
            now = new[position]
        if now is None:
            yield f"{was['name']} is gone"
        elif was["default"] not in (None, now["default"]):
            yield f"{was['name']} defaults to {now['default']}, not {was['default']}"
        elif was["kind"] in POSITIONAL and (
            now["kind"] not in POSITIONAL or new.index(now) != position
        ):
            yield f"{was['name']} is no longer argument {position}"
        elif was["kind"] != "POSITIONAL_ONLY" == now["kind"]:
            yield f"{was['name']} can no longer be named"
    if not any(each["kind"].startswith("VAR_") for each in old):
        known = {each["name"] for each in old}
        for now in new:
            needed = now["default"] is None and not now["kind"].startswith("VAR_")
            if needed and now["name"] not in known and now["kind"] != "POSITIONAL_ONLY":
                yield f"{now['name']} is new and required"


@pytest.mark.parametrize(
    "module",
    ["paramserver", "paramserver.torch", "paramserver.ray", "paramserver.app.tables.optimizers"],
)
def test_python_names_members_and_parameters(release, module):
    extra = module.removeprefix("paramserver.")
    if extra in ("torch", "ray") and find_spec(extra) is None:
        missing(extra)
    old, new = surfaces(release, module)
    assert any(old.values())
    breaks = [f"{name} is gone" for name in old if name not in new]
    for name in old.keys() & new.keys() - HANDLES:
        if old[name] is not None and new[name] is None:
            breaks.append(f"{name} can no longer be called")
        elif old[name] is not None:
            breaks += [f"{name}: {how}" for how in broken_calls(old[name], new[name])]
    for name in FORWARDED.keys() & old.keys() & new.keys():
        if all(each["kind"] != "VAR_KEYWORD" for each in new[name]):
            tables = [old[f"{kind}Table.{FORWARDED[name]}"] for kind in ("Dense", "Sparse")]
            lost = {each["name"] for table in tables for each in table}
            lost -= {each["name"] for each in new[name]}
            breaks += [f"{name}: {keyword} is gone" for keyword in lost]
    assert breaks == []


def test_commands_flags_and_arguments(release):
    old, new = surfaces(release, "commands")
    assert "paramserver serve --data-dir" in old
    assert {name: new.get(name) for name in old} == old
    for name in new.keys() - old.keys():
        assert not (new[name].get("required") and name.rpartition(" ")[0] in old), name


def schema_facts(document, schema, path, within=()):
    """Each field, each choice of its value, and whether it is required, as paths."""
    yield path
    if reference := schema.get("$ref"):
        if reference not in within:
            target = document["components"]["schemas"][reference.rpartition("/")[2]]
            yield from schema_facts(document, target, path, (*within, reference))
        return
    fields = schema.get("properties", {})
    path += tuple(f"{name}={each['const']}" for name, each in fields.items() if "const" in each)
    yield path
    for name, field in fields.items():
        yield from schema_facts(document, field, (*path, name), within)
    required = [name for name in schema.get("required", ()) if name not in TAGS]
    yield from ((*path, f"requires {name}") for name in required)
    yield from ((*path, f"may be {value}") for value in schema.get("enum", ()))
    parts = [part for key in ("oneOf", "anyOf", "allOf") for part in schema.get(key, ())]
    for part in [*parts, schema.get("items"), schema.get("additionalProperties")]:
        if isinstance(part, dict):
            yield from schema_facts(document, part, path, within)


def route_facts(url):
    document, facts = httpx.get(f"{url}/openapi.json", trust_env=False, timeout=60).json(), set()
    for route, methods in document["paths"].items():
        for method, operation in methods.items():
            path = (method, route)
            facts |= {path, *((*path, each["name"]) for each in operation.get("parameters", ()))}
            bodies = {"request": operation.get("requestBody", {})}
            bodies |= {code: body for code, body in operation["responses"].items() if code < "3"}
            for role, body in bodies.items():
                for media, content in body.get("content", {}).items():
                    schema = content.get("schema", {})
                    facts.update(schema_facts(document, schema, (*path, role, media)))
    return facts


def untagged_configs(name):
    whole = {"name": name, "kind": "sparse", "dim": 1, "optimizer": {"type": "sgd"}}
    yield {key: value for key, value in whole.items() if key != "kind"}
    for part in ("optimizer", "initializer", "accessor", "admission"):
        yield whole | {part: {}}
    yield {"name": name, "kind": "global_step", "schedule": {"gamma": 0.5}}


def test_routes_methods_and_fields(release, url, name, tmp_path):
    with release.servers(1, tmp_path) as server:
        old, new = route_facts(server.url), route_facts(url)
        for page in ("/", "/docs", "/redoc", "/dashboard", "/metrics", "/healthz", "/readyz"):
            was, now = (httpx.get(each + page, trust_env=False) for each in (server.url, url))
            assert was.status_code in (404, now.status_code), page
        for config in untagged_configs(name):
            was, now = (httpx.post(f"{each}/v1/tables", json=config) for each in (server.url, url))
            assert was.status_code == now.status_code == 422, config
    demands = {fact for fact in old | new if "request" in fact and fact[-1].startswith("requires ")}
    assert any(fact[-2:] == ("type=adam", "betas") for fact in old)
    assert sorted(old - new - demands) == []
    assert sorted(fact for fact in demands - old if fact[:-1] in old) == []


def test_typescript_exports(release, tmp_path):
    """The compiler accepts today's package wherever the release's declarations are expected."""
    current = ROOT / "clients" / "typescript"
    if not (current / "node_modules").exists():
        missing("`npm ci` in clients/typescript")

    def compile_(*arguments):
        command = [needs_program("npx"), "--no-install", "tsc", "--strict", "--types", "node"]
        command += ["--target", "es2022", "--module", "nodenext", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=150)
        assert done.returncode == 0, done.stdout + done.stderr

    (tmp_path / "node_modules").symlink_to(current / "node_modules")
    shutil.copy(current / "package.json", tmp_path)
    shutil.copytree(current / "src", tmp_path / "new")
    shutil.copytree(release.folder / "clients" / "typescript" / "src", tmp_path / "source")
    compile_("--declaration", "--emitDeclarationOnly", "--outDir", "old", "source/index.ts")
    for path in tmp_path.glob("old/*.d.ts"):  # With hidden members, a class matches only itself.
        path.write_text(re.sub(r"(?m)^ *(private|protected) .*;$", "", path.read_text()))

    lines = ['import * as old from "./old/index.js";', 'import * as now from "./new/index.js";']
    lines.append("export const values: typeof old = now;")
    exports = " ".join(re.findall(r"{(.*?)}", (tmp_path / "old" / "index.d.ts").read_text(), re.S))
    declared = "".join(path.read_text() for path in tmp_path.glob("old/*.d.ts"))
    for name in set(re.findall(r"\b[A-Z]\w+", exports)):
        kind = (
            f"{name}<number>" if re.search(rf"(interface|type|class) {name}<", declared) else name
        )
        lines.append(f"export const read{name} = (x: now.{kind}): old.{kind} => x;")
        lines.append(f"export const keys{name} = (x: keyof old.{kind}): keyof now.{kind} => x;")
        if f"class {name}" not in declared:
            lines.append(f"export const pass{name} = (x: old.{kind}): now.{kind} => x;")
    (tmp_path / "check.ts").write_text("\n".join(lines))
    compile_("--noEmit", "check.ts")
