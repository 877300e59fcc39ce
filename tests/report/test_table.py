from vgmt_jax.report.table import Number, Table


def test_to_latex_escapes_text_and_omits_empty_columns():
    row = {"Run": r"[a_b] \input{x} & 5% ~^", "TER ↓": Number(40.74, 1.6), "Empty": None}
    assert Table.from_rows("title", "", [row]).to_latex().splitlines()[2:5] == [
        r"Run & TER $\downarrow$ \\",
        r"\midrule",
        r"{[}a\_b{]} \textbackslash{}input\{x\} \& 5\% \textasciitilde{}\textasciicircum{}"
        r" & 40.7 $\pm$ 1.6 \\",
    ]
