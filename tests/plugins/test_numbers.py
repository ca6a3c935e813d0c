# ruff: noqa: RUF001
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_rl_plugins.rewards.numeric import numeric

WRITTEN = {
    "1234.5": [
        "1,234.5",
        "1.234,5",
        "1 234,5",
        "1\u202f234.50",
        "1'234.5",
        "1{,}234.5",
        r"1\,234.5",
        "1234,5",
        "١٬٢٣٤٫٥",
    ],
    "1234567": ["12,34,567", "1.234.567", "1 234 567", r"\$1,\!234,\!567", "१२३४५६७", "1.234567E+06"],
    "0.75": [
        "3/4",
        "¾",
        r"\frac{3}{4}",
        r"$\dfrac34$",
        "0,750",
        "75%",
        r"75\%",
        r"7.5 \times 10^{-1}",
        "7.5\u00d710⁻¹",
    ],
    "-1.5": ["-1½", "-1 1/2", r"-\frac{3}{2}", r"-1\frac{1}{2}", "\u22121,5", "答案是-1.5。", "(1,5)"],
    "12": ["12 m²", r"12\text{ cm}^2", r"12^\circ", r"\sqrt{144}", "\uff11\uff12", r"\boxed{x = 12}", "**12**"],
    "1500000": ["1.5 million", "150万", "15 lakhs"],
    "1024": ["2^{10}", "2^10"],
    "6.283185307179586": [r"2\pi", r"\( 2 \cdot \pi \)"],
}


@pytest.mark.parametrize(("value", "written"), [(value, each) for value, forms in WRITTEN.items() for each in forms])
def test_a_number_is_read_however_it_is_written(value, written):
    assert [numeric(written, value), numeric(value, written)] == [1, 1]
    assert numeric(written, ["0", "1", "2", "3", "4", "5", "10", "144", "234", "567"]) == 0


@pytest.mark.parametrize(("result", "right"), [("18", "They need 18."), ("1,250", "1250"), ("-3", "-3")])
def test_a_worked_solution_expects_its_result(result, right):
    solution = f"Each of 4 crates holds 9, so 4*9=<<4*9=36>>36 in all.\n#### {result}"
    assert [numeric(right, solution), numeric(solution, solution), numeric("36", solution)] == [1, 1, 0]


@pytest.mark.parametrize(
    ("answer", "expected", "value"),
    [
        (r"So $\boxed{\frac{1}{2}}$, as step 3 shows.", r"Halve 1 to get $\boxed{0.5}$.", 1),
        (r"Add 3. That gives \frac{1}{2}.", "0.5", 1),
        (r"\frac{1}{2} of 8 is 4", "4", 1),
        ("#### Step 1\nIt is 7.", "7", 1),
        ("#### 7\nThat took 2 steps.", "7", 1),
        ("1,2,3", "3", 1),
        ("on 3/4/2020", "2020", 1),
        ("50", "50%", 1),
        ("0.5%", "50%", 0),
        (r"\boxed{1, 2}", "2", 0),
        (r"\frac{x}{2}", "2", 0),
        (r"\boxed{\log 100}", "100", 0),
        (r"\sqrt{9^{9^{9^{9}}}}", "9", 0),
        ("1/0", "0", 0),
        *[(rf"\boxed{{{each}}}", "2", 0) for each in ("2x", "x+2", "x=1, y=2", "x>2", "2i", "x^2+2")],
        *[(rf"\boxed{{{each}}}", "2", 1) for each in (r"\approx 2", r"2\,\Omega", r"2\text{ m}^2", "2 apples", r"\$2")],
        (r"\boxed{(1,2)}", ["1.2", "-1.2"], 0),
        (r"\boxed{1,2}", ["1.2", "2"], 0),
        (r"\boxed{1,200}", "1200", 1),
        (r"\boxed{1.5\text{ million}}", "1500000", 1),
        (r"\boxed{\displaystyle\frac{1}{2}}", "0.5", 1),
        (r"Put it in \boxed{}. It is 18", "18", 1),
        (r"<think>\boxed{17}? No.</think> It is 18", "18", 1),
        ("√4", "2", 1),
        ("2π", "2", 0),
        ("负5", "-5", 1),
        ("1億2000万", "120000000", 1),
        ("3万5000", "35000", 1),
        ("3 / 4", "0.75", 1),
        ("1000000000", "1000000000.5", 0),
        pytest.param("(" * 60 + r"\sqrt{4}" + ")" * 60, "2", 0, id="deeply nested"),
        pytest.param(r"\boxed{" * 20000, "2", 0, id="boxes that never close"),
    ],
)
def test_the_final_number_decides(answer, expected, value):
    assert numeric(answer, expected) == value


@given(st.integers(-(10**14), 10**14), st.sampled_from([",.", ".,", " ,", "'.", " ."]), st.sampled_from("0٠०๐"))
def test_any_amount_in_any_locale(cents, marks, zero):
    amount, digits = Decimal(cents).scaleb(-2), "".join(chr(ord(zero) + digit) for digit in range(10))
    written = f"{amount:,.2f}".translate(str.maketrans(",.0123456789", marks + digits))
    assert numeric(f"After 3 tries it is {written} euros.", str(amount)) == numeric(str(amount), written) == 1
    assert numeric(written, str(amount * 2 + Decimal("0.005"))) == 0


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"019.,-/^{}()%e# ½²", r"\frac", r"\sqrt", r"\boxed", "####"]), max_size=12))
def test_no_answer_raises(pieces):
    assert numeric("".join(pieces), "7") in (0, 1)
