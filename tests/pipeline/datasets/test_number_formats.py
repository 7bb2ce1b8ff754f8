"""Expected values follow ECMA-376, section 18.8.31, with runs of whitespace collapsed."""

import pytest

from pipeline.datasets.questions.workbooks.number_formats import BUILTIN_FORMATS, format_number

ACCOUNTING = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'
JULY_4_2027 = 46572


@pytest.mark.parametrize(
    ("value", "format_code", "expected"),
    [
        (1234.59, "####.#", "1234.6"),
        (0.631, "#.##", ".63"),
        (12, "#.0#", "12.0"),
        (0, "#,###", ""),
        (5, "0,000", "0,005"),
        (999.999, "#,##0.00", "1,000.00"),
        (1e20, "0.0", "100000000000000000000.0"),
        (12000, "#,", "12"),
        (12200000, '0.0,,"M"', "12.2M"),
        (123456789, "000-00-0000", "123-45-6789"),
        (3, '0". place"', "3. place"),
        (-3, '"$"0', "-$3"),
        (-0.001, "0.00", "0.00"),
        (0, '0;-0;"none"', "none"),
        (-4, "0;;0", ""),
        (-4, "0;@", "-4"),
        (-1234.5, ACCOUNTING, "$(1,234.50)"),
        (0, ACCOUNTING, "$-"),
        (1, '[=1]0" day";0" days"', "1 day"),
        (5551234, "[<=9999999]###-####;(###) ###-####", "555-1234"),
        (0.00012, "0.0E+00", "1.2E-04"),
        (99999, "0.00E+00", "1.00E+05"),
        (12345, "##0.0E+0", "12.3E+3"),
        (0, "0.00E+00", "0.00E+00"),
        (2, "# ?/?", "2"),
        (0, "# ?/?", "0"),
        (-1.25, "?/?", "-5/4"),
        (0.5, "# ?/8", "4/8"),
        (2.3, r'#\ ?/10" in"', "2 3/10 in"),
        (JULY_4_2027, "ddd d-mmm-yy", "Sun 4-Jul-27"),
        (JULY_4_2027, "[$-409]mmmm\\ d\\,\\ yyyy;@", "July 4, 2027"),
        (JULY_4_2027, '[$-411]yyyy"年"m"月"d"日"', "2027年7月4日"),
        (JULY_4_2027 + 0.9999999, "YYYY-MM-DD HH:MM:SS", "2027-07-05 00:00:00"),
        (0, "h:mm AM/PM", "12:00 AM"),
        (0.5, "h a/p", "12 p"),
        (75.26 / 86400, "mm:ss.0", "01:15.3"),
        (0.05, "[mm]:ss", "72:00"),
    ],
)
def test_format_number(value, format_code, expected):
    assert format_number(float(value), format_code, False) == expected


@pytest.mark.parametrize(
    ("value", "format_code"),
    [
        (1, "[DBNum1]0"),
        (1, '0"unclosed'),
        (1, "[>5]0"),
        (1e300, "yyyy"),
        (JULY_4_2027, "[$-411]ggge"),
        (JULY_4_2027, "[$-1070000]d/m/yyyy"),  # the Buddhist calendar
        (float("nan"), "0"),
    ],
)
def test_unsupported_format_is_an_error(value, format_code):
    with pytest.raises(ValueError, match="cannot be displayed"):
        format_number(float(value), format_code, False)


@pytest.mark.parametrize("format_id", BUILTIN_FORMATS)
def test_every_builtin_format_is_supported(format_id):
    assert any(map(str.isdigit, format_number(JULY_4_2027 + 0.25, BUILTIN_FORMATS[format_id], False)))
