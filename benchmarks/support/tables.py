"""Prints figures as Markdown, ready for the docs."""


def print_table(head, rows):
    rows = [[str(cell) for cell in row] for row in (head, *rows)]
    first, *widths = (max(4, *map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    for name, *cells in rows:
        print(f"| {name:<{first}} | {' | '.join(map(str.rjust, cells, widths))} |")
    print(flush=True)


def verdict(value, target, form=".2f"):
    if value >= target:
        return f"{value:{form}} >= {target:{form}} met"
    return f"{value:{form}} < {target:{form}} MISSED"
