"""Prints the types and signatures of rustdoc's JSON as Rust."""

import re
from typing import Any

Json = Any

# Foreign items that are not public in the top module of the path that defines them.
PUBLIC_MODULES = {"std::os": "std::os::fd", "std::sync::atomic": "std::sync::atomic"}
PRELUDE = """AsMut AsRef Box Clone Copy Default Eq Fn FnMut FnOnce From Future Into IntoIterator
    Iterator Option Ord PartialEq PartialOrd Send Sized String Sync Unpin Vec""".split()


class Printer:
    def __init__(self, doc: Json, names: dict[str, str]) -> None:
        """`names` gives the public path for the defining path of each of our items."""
        self.doc, self.names = doc, names
        self.self_type = self.self_trait = ""

    def name(self, item_id: int) -> str:
        parts = self.doc["paths"].get(str(item_id), {"path": ["ccl"]})["path"]
        if known := self.names.get("::".join(parts)):
            return known
        if parts[0].startswith("ccl"):
            return "hidden"
        if parts[0] == "bytemuck":
            return f"bytemuck::{parts[-1]}"
        if parts[0] == "cust_core":
            return f"ccl::gpu::cust::memory::{parts[-1]}"
        crate = {"core": "std", "alloc": "std", "cust": "ccl::gpu::cust"}.get(parts[0], parts[0])
        path = "::".join([crate, *parts[1:]])
        modules = [to for start, to in PUBLIC_MODULES.items() if path.startswith(start)]
        module = modules[0] if modules else "::".join([crate, *parts[1:-1][:1]])
        return f"{module}::{parts[-1]}"

    def path(self, path: Json, associated: tuple[str, ...] = ()) -> str:
        name = self.name(path["id"])
        name = (
            last if name.startswith("std::") and (last := name.split("::")[-1]) in PRELUDE else name
        )
        if not path["args"]:
            return name + angle(list(associated))
        if call := path["args"].get("parenthesized"):
            return f"{name}({', '.join(map(self.type, call['inputs']))}){self.output(call)}"
        angled = path["args"]["angle_bracketed"]
        parts = [self.argument(it) for it in angled["args"]]
        for it in angled["constraints"]:
            if "equality" in it["binding"]:
                parts.append(f"{it['name']} = {self.type(it['binding']['equality']['type'])}")
            else:
                parts.append(f"{it['name']}: {self.bounds(it['binding']['constraint'])}")
        return name + angle([*parts, *associated])

    def argument(self, argument: Json) -> str:
        if "type" in argument:
            return self.type(argument["type"])
        return str(argument.get("lifetime") or argument["const"]["expr"])

    def output(self, signature: Json) -> str:
        return f" -> {self.type(signature['output'])}" if signature["output"] else ""

    def pointee(self, inner: Json) -> str:
        text = self.type(inner["type"])
        return f"({text})" if text.startswith(("dyn ", "impl ")) and " + " in text else text

    def type(self, node: Json) -> str:
        ((kind, it),) = node.items()
        match kind:
            case "resolved_path":
                return self.path(it)
            case "generic" | "primitive":
                return str({"Self": self.self_type, "never": "!"}.get(it, it))
            case "tuple":
                return f"({', '.join(map(self.type, it))}{',' * (len(it) == 1)})"
            case "slice":
                return f"[{self.type(it)}]"
            case "array":
                return f"[{self.type(it['type'])}; {it['len']}]"
            case "borrowed_ref":
                lifetime = f"{it['lifetime']} " if it["lifetime"] else ""
                return f"&{lifetime}{'mut ' * it['is_mutable']}{self.pointee(it)}"
            case "raw_pointer":
                return f"*{'mut' if it['is_mutable'] else 'const'} {self.pointee(it)}"
            case "impl_trait":
                return f"impl {self.bounds(it)}"
            case "dyn_trait":
                bounds = [binder(each) + self.path(each["trait"]) for each in it["traits"]]
                return "dyn " + " + ".join(filter(None, [*bounds, it["lifetime"]]))
            case "function_pointer":
                abi = 'extern "C" ' * (it["header"]["abi"] != "Rust")
                inputs = ", ".join(self.type(each) for _, each in it["sig"]["inputs"])
                head = f"{binder(it)}{'unsafe ' * it['header']['is_unsafe']}{abi}"
                return f"{head}fn({inputs}){self.output(it['sig'])}"
            case "qualified_path":
                return f"<{self.type(it['self_type'])} as {self.path(it['trait'])}>::{it['name']}"
        raise ValueError(f"unknown kind of type: {kind}")

    def bounds(self, bounds: list[Json]) -> str:
        return " + ".join(map(self.bound, bounds))

    def bound(self, bound: Json) -> str:
        ((kind, it),) = bound.items()
        if kind == "trait_bound":
            return str(binder(it) + "?" * (it["modifier"] == "maybe") + self.path(it["trait"]))
        if kind == "use":
            return f"use<{', '.join(name for each in it for name in each.values())}>"
        return str(it)

    @staticmethod
    def is_explicit_type(parameter: Json) -> bool:
        kind = parameter["kind"]
        return "lifetime" not in kind and not kind.get("type", {}).get("is_synthetic")

    def arguments(self, generics: Json) -> str:
        return angle([it["name"] for it in generics["params"]])

    def generics(self, scopes: list[Json], lifetimes: tuple[str, ...] = ()) -> tuple[str, str]:
        """The parameter list and the where clause for nested scopes."""
        first, rest, clauses = list(lifetimes), [], []
        for scope in filter(None, scopes):
            for parameter in scope["params"]:
                name, kind = parameter["name"], parameter["kind"]
                if "lifetime" in kind:
                    first.append(bounded(name, " + ".join(kind["lifetime"]["outlives"])))
                elif "const" in kind:
                    rest.append(f"const {name}: {self.type(kind['const']['type'])}")
                elif self.is_explicit_type(parameter):
                    rest.append(bounded(name, self.bounds(kind["type"]["bounds"])))
            for clause in scope["where_predicates"]:
                if it := clause.get("bound_predicate"):
                    clauses.append(
                        f"{binder(it)}{self.type(it['type'])}: {self.bounds(it['bounds'])}"
                    )
                elif it := clause.get("lifetime_predicate"):
                    clauses.append(bounded(it["lifetime"], " + ".join(it["outlives"])))
        return angle(first + rest), f" where {', '.join(clauses)}" if clauses else ""

    @staticmethod
    def input_names(function: Json) -> list[str]:
        names = ["this" if name == "self" else name for name, _ in function["sig"]["inputs"]]
        return [it if it.isidentifier() and it != "_" else f"_{n}" for n, it in enumerate(names)]

    def signature(self, name: str, function: Json, outer: Json, is_free: bool) -> str:
        """With `is_free`, a method becomes a function whose first parameter is `this`."""
        names = self.input_names(function)
        types = [self.type(it) for _, it in function["sig"]["inputs"]]
        output, lifetimes = self.output(function["sig"]), tuple[str, ...]()
        if names[:1] == ["this"] and not is_free:
            names[0] = "self"
        elif names[:1] == ["this"] and re.match(r"&[^']", types[0]):
            # A free function has no rule that ties an elided lifetime to its first parameter.
            named = re.sub(r"&(?!')", "&'this ", re.sub(r"'_\b", "'this", output))
            if named != output:
                output, lifetimes, types[0] = named, ("'this",), f"&'this {types[0][1:]}"
        declared, where = self.generics([outer, function["generics"]], lifetimes)
        header = function["header"]
        words = "".join(f"{it} " for it in ("const", "async", "unsafe") if header[f"is_{it}"])
        inputs = ", ".join(f"{each}: {kind}" for each, kind in zip(names, types))
        return f"{words}fn {name}{declared}({inputs}){output}{where}"


def angle(parts: list[str]) -> str:
    return f"<{', '.join(parts)}>" if parts else ""


def bounded(name: str, bounds: str) -> str:
    return f"{name}: {bounds}" if bounds else name


def binder(node: Json) -> str:
    names = [it["name"] for it in node["generic_params"]]
    return f"for{angle(names)} " if names else ""
