"""Write the figures of eval/results/ into the README and docs/results.md: python -m eval.tables"""

from eval.tables.pages import PAGES, updated_page

if __name__ == "__main__":
    for page in PAGES:
        page.write_text(updated_page(page), encoding="utf-8")
