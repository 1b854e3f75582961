"""Has the compiler compare our declarations of a vendor's library with the vendor's own header."""

import re
import subprocess

PRELUDE = """
#include <type_traits>
#include <utility>

template <class T> constexpr bool opaque = false;
// Our structs have other names, so arguments are compared by their size and by being pointers.
template <class T> constexpr int shape() {
  if constexpr (std::is_void_v<T> || opaque<T>) return 0;
  else if constexpr (!std::is_pointer_v<T>) return 2 * sizeof(T);
  else if constexpr (DEEP) return 1 + 2 * shape<std::remove_pointer_t<T>>();
  else return 1;
}
template <class R, class... A> constexpr auto shapes(R (*)(A...)) {
  return std::integer_sequence<int, shape<R>(), shape<A>()...>{};
}
#define SAME_CALL(a, b) static_assert(std::is_same_v<decltype(shapes(a)), decltype(shapes(b))>);
"""


def checks(header, their_function):
    constants = re.findall(r"constexpr \w+ (\w+) = .*; *// ([A-Z_0-9]+)\b", header)
    assert len(constants) == header.count("constexpr")
    for ours, theirs in constants:
        yield f"static_assert(ours::{ours} == {theirs});"
    functions = re.findall(r"(?m)^ +X\((\w+),", header)
    assert len(functions) == len(re.findall(r"\bX\(", header))
    for name in functions:
        yield f"#undef {name}"  # CUDA's header renames some.
        yield f"SAME_CALL(ours::Library{{}}.{name}, {their_function(name)})"
    structs = re.findall(r"struct (\w+) \{ *// (start of )?(\w+)\n(.*?)\n\};", header, re.S)
    assert len(structs) == len(re.findall(r"struct \w+ \{", header)) - 1  # all but the table of functions
    for name, partial, theirs, body in structs:
        ours = f"ours::{name}"
        if not partial:
            yield f"static_assert(sizeof({ours}) == sizeof({theirs}));"
        for line in body.splitlines():
            declaration, _, renamed = map(str.strip, line.partition("//"))
            called = re.findall(r"\(\*(\w+)\)", declaration)
            for field in called or re.findall(r"(\w+)(?:\[\d+\])?[,;]", declaration):
                if not field.startswith("unused"):
                    path = renamed or field
                    yield f"static_assert(offsetof({ours}, {field}) == offsetof({theirs}, {path}));"
                    yield f"static_assert(sizeof({ours}::{field}) == sizeof((({theirs}*)0)->{path}));"
                    if called:
                        yield f"SAME_CALL({ours}{{}}.{field}, (({theirs}*)0)->{path})"


def complaints(header, theirs, *, flags=(), extra="", deep=False, opaque=(), their_function="(::{})".format):
    """What the compiler says of the text `header`, given `#include <theirs>`.

    `deep` also compares what pointers point to, which takes a header whose structs are all whole, but for
    those in `opaque`, which are our `void`.
    """
    [namespace] = re.findall(r"^namespace ([\w:]+) \{", header, re.M)
    source = [header.replace("#pragma once", ""), f"#include <{theirs}>", f"namespace ours = {namespace};"]
    source += [PRELUDE, *(f"template <> constexpr bool opaque<{name}> = true;" for name in opaque)]
    source += [*checks(header, their_function), extra]
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-DDEEP={int(deep)}", *flags, "-xc++", "-"]
    return subprocess.run(command, input="\n".join(source), capture_output=True, text=True).stderr
