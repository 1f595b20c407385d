"""Writes src/ from a release's rustdoc: code that stops compiling if its API changes.

Run it only for a new release:  python3 generate.py CHECKOUT_OF_THE_RELEASE
"""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from syntax import Json, Printer

# The file in src/, the crate and its features. A file has only what the earlier ones lack.
BUILDS = [
    ("ccl", "ccl", ""),
    ("ccl_core", "ccl-core", ""),
    ("conformance", "ccl-core", "conformance"),
    ("simulator", "ccl-core", "simulator"),
    ("cuda", "ccl", "cuda"),
    ("ccl_cuda", "ccl-cuda", ""),
    ("ccl_ib", "ccl-ib", ""),
    ("ccl_net_nccl", "ccl-net-nccl", ""),
    ("ccl_net_tcp", "ccl-net-tcp", ""),
    ("ccl_shm", "ccl-shm", ""),
    ("ccl_side_channel", "ccl-side-channel", ""),
]
# Only what `ccl` re-exports from these is stable.
INTERNAL = {"ccl_cuda"}
IGNORED = {"Drop", "Freeze", "StructuralPartialEq", "UnsafeUnpin", "TrivialClone"}
# The supertraits that `Outside` in lib.rs has. A trait with any other is sealed.
OUTSIDE_TRAITS = {"Clone", "Copy", "Debug", "Pod", "Send", "Sized", "Sync"}


def document(checkout: Path, crate: str, features: str) -> Json:
    target = Path(os.environ.get("CARGO_TARGET_DIR", checkout / "target"))
    cargo = ["cargo", "rustdoc", "--lib", "--no-default-features", "-p", crate, "-F", features]
    rustdoc = ["--", "-Zunstable-options", "--output-format=json"]
    environment = {**os.environ, "RUSTC_BOOTSTRAP": crate.replace("-", "_")}
    subprocess.run(cargo + rustdoc, cwd=checkout, env=environment, check=True)
    return json.loads((target / "doc" / f"{crate.replace('-', '_')}.json").read_text())


def definition(doc: Json, item_id: int) -> str:
    return "::".join(doc["paths"].get(str(item_id), {"path": ["hidden"]})["path"])


def exports(docs: Json, doc: Json, module: Json, path: str) -> Iterator[tuple[str, Json, Json]]:
    """Each public path below `module`, with its item and that item's crate, if it is ours."""
    for item_id in module["inner"]["module"]["items"]:
        home, item = doc, doc["index"][str(item_id)]
        use = item["inner"].get("use")
        name = use["name"] if use else item["name"]
        if use:
            home, item = find(docs, doc, use["id"])
        if use and use["is_glob"]:
            yield from exports(docs, home, item, path)
        elif item and "module" in item["inner"]:
            yield from exports(docs, home, item, f"{path}::{name}")
        else:
            yield f"{path}::{name}", home, item or {"foreign": definition(doc, use["id"])}


def find(docs: Json, doc: Json, item_id: int) -> tuple[Json, Json]:
    if str(item_id) in doc["index"]:
        return doc, doc["index"][str(item_id)]
    wanted = definition(doc, item_id)
    home = docs.get(wanted.split("::")[0])
    for key, summary in home["paths"].items() if home else ():
        if "::".join(summary["path"]) == wanted and key in home["index"]:
            return home, home["index"][key]
    return None, None


class Uses(Printer):
    """Prints the lines that use one item."""

    def item(self, path: str, item: Json) -> Iterator[str]:
        ((kind, inner),) = item["inner"].items()
        if kind == "function":
            yield self.forwarder(item["name"], inner, path)
        elif kind == "constant":
            yield f"const _: {self.type(inner['type'])} = {path};"
        elif kind == "type_alias":
            yield self.same_type(path, self.type(inner["type"]), inner["generics"])
        elif kind == "trait":
            yield from self.trait(path, inner)
        elif kind in ("struct", "enum"):
            self.self_type = path + self.arguments(inner["generics"])
            is_open = "non_exhaustive" in item["attrs"]
            yield from getattr(self, kind)(path, inner, is_open)
        blocks = [it["inner"]["impl"] for it in self.items(impl_ids(inner))]
        yield from self.impls(blocks, inner["generics"] if kind in ("struct", "enum") else None)

    def items(self, ids: list[int]) -> list[Json]:
        return [self.doc["index"][str(it)] for it in ids if str(it) in self.doc["index"]]

    def same_type(self, path: str, other: str, generics: Json) -> str:
        return self.check([generics], f"it: {path}{self.arguments(generics)}", other, "it")

    def check(self, generics: list[Json], inputs: str, output: str, body: str) -> str:
        declared, where = self.generics(generics)
        return f"check!({declared}({inputs}) -> {output}{where} {{ {body} }});"

    def fields(self, ids: list[int]) -> list[tuple[str, str]]:
        return [(it["name"], self.type(it["inner"]["struct_field"])) for it in self.items(ids)]

    def constructor(self, path: str, generics: Json, fields: list[tuple[str, str]]) -> str:
        inputs = ", ".join(f"_{name}: {kind}" for name, kind in fields)
        values = ", ".join(f"{name}: _{name}" for name, _ in fields)
        return self.check([generics], inputs, self.self_type, f"{path} {{ {values} }}")

    def struct(self, path: str, inner: Json, is_open: bool) -> Iterator[str]:
        ids, has_private = field_ids(inner["kind"])
        if not is_open and not has_private:
            yield self.constructor(path, inner["generics"], self.fields(ids))
            return
        for name, kind in self.fields(ids):
            yield self.check(
                [inner["generics"]], f"it: {self.self_type}", kind, f"field!(it.{name})"
            )

    def enum(self, path: str, inner: Json, is_open: bool) -> Iterator[str]:
        variants = self.items(inner["variants"])
        for variant in variants:
            ids, _ = field_ids(variant["inner"]["variant"]["kind"])
            yield self.constructor(
                f"{path}::{variant['name']}", inner["generics"], self.fields(ids)
            )
        if not is_open and not inner["has_stripped_variants"]:
            arms = " | ".join(f"{path}::{it['name']} {{ .. }}" for it in variants)
            body = f"let ({arms}) = it;"
            yield self.check([inner["generics"]], f"it: {self.self_type}", "()", body)

    def impls(self, blocks: list[Json], declared: Json) -> Iterator[str]:
        """`declared` has the generics of the type that `blocks` belong to, if there is one."""
        bounds = defaultdict(list)
        for block in blocks:
            self.self_type = self.type(block["for"])
            members, trait, generics = self.items(block["items"]), block["trait"], block["generics"]
            if not trait:
                yield from self.members(members, f"<{self.self_type}>", generics)
            elif not (block["blanket_impl"] or block["is_negative"] or last_name(trait) in IGNORED):
                if block["is_synthetic"]:
                    # An auto trait's impl leaves out the bounds of the type's declaration.
                    generics = {**generics, "params": declared["params"]}
                types = [(it["name"], it["inner"].get("assoc_type")) for it in members]
                associated = tuple(f"{name} = {self.type(it['type'])}" for name, it in types if it)
                template = self.check([generics], f"it: {self.self_type}", "impl @", "it")
                bounds[template].append(self.path(trait, associated))
        for template, traits in bounds.items():
            public = [it for it in traits if "hidden" not in it]
            yield from [template.replace("@", " + ".join(public))] if public else []

    def members(self, members: list[Json], owner: str, generics: Json) -> Iterator[str]:
        for member in members:
            name, inner = member["name"], member["inner"]
            if "function" in inner:
                yield self.forwarder(name, inner["function"], f"{owner}::{name}", generics)
            elif "assoc_const" in inner:
                kind = re.sub("&(?!')", "&'static ", self.type(inner["assoc_const"]["type"]))
                yield self.check([generics], "", kind, f"{owner}::{name}")

    def forwarder(self, name: str, function: Json, callee: str, outer: Json = None) -> str:
        """A function with the released signature, which calls today's."""
        parameters = function["generics"]["params"]
        types = [it["name"] for it in parameters if self.is_explicit_type(it)]
        inputs = ", ".join(self.input_names(function))
        call = f"{callee}{'::<' + ', '.join(types) + '>' if types else ''}({inputs})"
        call += ".await" if function["header"]["is_async"] else ""
        signature = self.signature(name, function, outer, is_free=True)
        if "hidden" in signature.partition(") ->")[2]:
            signature, call = signature.partition(" ->")[0], f"_ = {call};"
        return f"item!({signature} {{ {call} }});"

    def trait(self, path: str, inner: Json) -> Iterator[str]:
        members, generics = self.items(inner["items"]), inner["generics"]
        full = path + self.arguments(generics)
        self.self_type, self.self_trait = "This", full
        this = {"name": "This", "kind": {"type": {"bounds": [{"text": full}]}}}
        with_this = {**generics, "params": [*generics["params"], this]}
        yield from self.members(members, f"<This as {full}>", with_this)
        if public := [it for it in map(self.bound, inner["bounds"]) if "hidden" not in it]:
            yield self.check([with_this], "it: This", f"impl Sized + {' + '.join(public)}", "it")
        if inner["is_dyn_compatible"]:
            yield self.check([generics], f"_: &dyn {full}", "()", "")
        traits = [it["trait_bound"]["trait"] for it in inner["bounds"] if "trait_bound" in it]
        if set(map(last_name, traits)) <= OUTSIDE_TRAITS:
            yield from self.implementations(full, inner, members)

    def implementations(self, trait: str, inner: Json, members: list[Json]) -> Iterator[str]:
        """One with only the required members, and one that overrides all others too."""
        self.self_type = "Self"
        declared, where = self.generics([inner["generics"]])
        required = [it for it in members if not has_default(it)]
        for chosen in [required] + [members] * (members != required):
            head = f"{'unsafe ' * inner['is_unsafe']}impl{declared} {trait} for Outside{where}"
            lines = "".join(f"\n        {self.member(it)}" for it in chosen)
            yield f"implement!({head} {{{lines}\n    }});"

    def member(self, member: Json) -> str:
        name, inner = member["name"], member["inner"]
        if "function" in inner:
            return f"{self.signature(name, inner['function'], None, is_free=False)} {{ panic!() }}"
        if "assoc_const" in inner:
            return f"const {name}: {self.type(inner['assoc_const']['type'])} = any();"
        return f"type {name} = u32;"


def last_name(path: Json) -> str:
    return str(path["path"].split("::")[-1])


def impl_ids(inner: Json) -> list[int]:
    return [] if isinstance(inner, str) else inner.get("impls", inner.get("implementations", []))


def field_ids(kind: Json) -> tuple[list[int], bool]:
    """The public fields, and whether there are others."""
    if isinstance(kind, str):
        return [], False
    ((shape, fields),) = kind.items()
    if shape == "tuple":
        return fields, None in fields
    return fields["fields"], fields["has_stripped_fields"]


def has_default(member: Json) -> bool:
    ((kind, inner),) = member["inner"].items()
    return bool(inner[{"function": "has_body", "assoc_const": "value"}.get(kind, "type")])


def main() -> None:
    builds = {file: document(Path(sys.argv[1]), *build) for file, *build in BUILDS}
    names: dict[str, str] = {}
    found = {}
    for file, doc in builds.items():
        if file not in INTERNAL:
            root = doc["index"][str(doc["root"])]
            found[file] = sorted(exports(builds, doc, root, root["name"]), key=lambda it: it[0])
            for path, home, item in found[file]:
                names.setdefault(item.get("foreign") or definition(home, item["id"]), path)

    written: set[str] = set()
    for file, paths in found.items():
        sections = defaultdict(list)
        for path, home, item in paths:
            lines = [f"item!(use {path} as _;);"]
            if home:
                uses, first = Uses(home, names), names[definition(home, item["id"])]
                ((kind, inner),) = item["inner"].items()
                if first != path and kind in ("struct", "enum"):
                    same = first + uses.arguments(inner["generics"])
                    lines.append(uses.same_type(path, same, inner["generics"]))
                lines += uses.item(first, item)
            for line in lines:
                if "hidden" in line:
                    print(f"left out, since it names a hidden item: {line}", file=sys.stderr)
                elif line not in written:
                    written.add(line)
                    sections[path].append(line)
        text = "".join("\n" + "".join(f"{it}\n" for it in lines) for lines in sections.values())
        header = "// Written by generate.py. A change here breaks the release's users.\n"
        (Path(__file__).parent / "src" / f"{file}.rs").write_text(header + text)


if __name__ == "__main__":
    main()
