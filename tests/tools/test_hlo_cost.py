import pytest

from tools.benchmark.hlo_cost import ProgramCost, count_cost

NEGATE = """
%negation (x: f32[10]) -> f32[10] {
  %x = f32[10]{0} parameter(0)
  ROOT %y = f32[10]{0} negate(%x)
}
"""
TWO_KERNELS = """
%twice (a: f32[10]) -> f32[10] {
  %a = f32[10]{0} parameter(0)
  %b = f32[10]{0} fusion(%a), kind=kLoop, calls=%negation, metadata={op_name="f(x)/%neg"}
  ROOT %c = f32[10]{0} copy(%b)
}
"""
CONDITION = """
%is_running (a: f32[10]) -> pred[] {
  %a = f32[10]{0} parameter(0)
  ROOT %b = pred[] custom-call(%a), custom_call_target="check"
}
"""
TABLE = """
  %table = f32[1000,8]{1,0} parameter(0)
  %indices = s32[5,1]{1,0} parameter(1)
  %rows = f32[5,8]{1,0} parameter(2)
  %start = s32[] parameter(3)
"""


def make_module(entry_body, *computations):
    return f"HloModule m\n{''.join(computations)}\nENTRY %main () -> () {{\n{entry_body}\n}}\n"


def count_caller(instruction):
    body = f"  %input = f32[10]{{0}} parameter(0)\n  ROOT %output = f32[10]{{0}} {instruction}"
    return count_cost(make_module(body, NEGATE, TWO_KERNELS, CONDITION))


def test_count_cost_omits_views_and_library_workspace():
    body = """
  %a = bf16[4,8]{1,0} parameter(0)
  %b = bf16[16]{0} parameter(1)
  %view = bf16[8,2]{1,0} bitcast(%b)
  %gemm = (f32[4,2]{1,0}, s8[4194304]{0}) custom-call(%a, /*index=1*/%view), custom_call_target="x"
  ROOT %product = f32[4,2]{1,0} get-tuple-element(%gemm), index=0"""
    assert count_cost(make_module(body)) == ProgramCost(1, 64 + 32 + 32)


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("fusion(%input), kind=kLoop, calls=%negation", ProgramCost(1, 80)),
        ("call(%input), to_apply=%twice", ProgramCost(2, 160)),
        ("conditional(%input), branch_computations={%negation, %twice}", ProgramCost(2, 160)),
        (
            "while(%input), condition=%is_running, body=%twice, "
            'backend_config={"known_trip_count":{"n":"7"}}',
            ProgramCost(14, 7 * 160),
        ),
        ("while(%input), condition=%is_running, body=%twice", ProgramCost(3, 160 + 41, 1)),
    ],
)
def test_count_cost_follows_called_computations(instruction, expected):
    assert count_caller(instruction) == expected


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    ("instruction", "expected_bytes"),
    [
        ("f32[2,8]{1,0} slice(%table), slice={[0:2], [0:8]}", 2 * 64),
        ("f32[1,8]{1,0} dynamic-slice(%table, %start, %start)", 2 * 32 + 4),
        ("f32[5,8]{1,0} gather(%table, %indices), slice_sizes={1,8}", 2 * 160 + 20),
        ("f32[1000,8]{1,0} dynamic-update-slice(%table, %rows, %start, %start)", 2 * 160 + 4),
        ("f32[1000,8]{1,0} scatter(%table, %indices, %rows), to_apply=%add", 3 * 160 + 20),
        ("f32[8]{0} reduce(%table, %start), dimensions={0}, to_apply=%add", 32_000 + 4 + 32),
    ],
)
def test_count_cost_counts_only_touched_bytes(instruction, expected_bytes, is_fused):
    body = f"{TABLE}  ROOT %result = {instruction}"
    module = make_module(body)
    if is_fused:
        shape = instruction.split()[0]
        fusion = f"{shape} fusion(%table, %indices, %rows, %start), calls=%fused"
        module = make_module(f"{TABLE}  ROOT %f = {fusion}", f"%fused () -> () {{{body}\n}}\n")
    assert count_cost(module) == ProgramCost(1, expected_bytes)


def test_count_cost_reads_only_gathered_rows_through_a_conversion():
    fused = f"""%fused () -> () {{{TABLE}
  %half = bf16[1000,8]{{1,0}} convert(%table)
  %picked = bf16[5,8]{{1,0}} gather(%half, %indices), slice_sizes={{1,8}}
  %copied = f32[5,8]{{1,0}} copy(%rows)
  ROOT %both = (bf16[5,8]{{1,0}}, f32[5,8]{{1,0}}) tuple(%picked, %copied)
}}
"""
    body = f"{TABLE}  ROOT %f = (bf16[5,8], f32[5,8]) fusion(%table, %indices), calls=%fused"
    assert count_cost(make_module(body, fused)) == ProgramCost(1, 160 + 20 + 80 + 2 * 160)


def test_count_cost_counts_a_fused_library_call_by_its_slice_without_workspace():
    fused = f"""%fused () -> () {{{TABLE}
  %part = f32[8,8]{{1,0}} slice(%table), slice={{[0:8], [0:8]}}
  %gemm = (f32[5,8]{{1,0}}, s8[33554432]{{0}}) custom-call(%rows, %part), custom_call_target="x"
  %product = f32[5,8]{{1,0}} get-tuple-element(%gemm), index=0
  %workspace = s8[33554432]{{0}} get-tuple-element(%gemm), index=1
  ROOT %both = (f32[5,8]{{1,0}}, s8[33554432]{{0}}) tuple(%product, %workspace)
}}
"""
    body = f"{TABLE}  ROOT %f = (f32[5,8], s8[33554432]) fusion(%table, %rows), calls=%fused"
    assert count_cost(make_module(body, fused)) == ProgramCost(1, 256 + 160 + 160)


def test_count_cost_rejects_text_without_entry():
    with pytest.raises(ValueError, match="no ENTRY"):
        count_cost(NEGATE)
