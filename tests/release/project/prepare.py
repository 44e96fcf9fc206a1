def write_rows(count, rows):
    rows.write_text("".join(f'{{"text": "{n} + 1 = {n + 1}"}}\n' for n in range(count)))
