"""The errors for a row whose columns do not tell which text is meant."""

from detox.data.columns import MESSAGE_COLUMNS
from detox.data.rows import ReadOptions, Row
from detox.runtime.errors import InputError, NoTextError


def ambiguous_row_error(row: Row, first_column: str, second_column: str) -> InputError:
    return InputError(
        f"{row.where}: the row can be read in two ways, by '{first_column}' or by '{second_column}'. Name one with "
        "--column (in a recipe, with the `column` key beside the file's name), or remove the other."
    )


def no_text_error(row: Row, read_options: ReadOptions) -> NoTextError:
    if read_options.column:
        return NoTextError(
            f"{row.where}: no column named '{read_options.column}' (found: {row.names}). Give it that name."
        )
    for name in MESSAGE_COLUMNS:
        if isinstance(row.get(name), str) and row.get(name):
            return NoTextError(
                f"{row.where}: '{name}' is neither a list of messages nor a transcript that opens with 'Human:' and "
                "goes on with 'Assistant:'. Correct the row, or name the column with --column to have it read as one "
                "text."
            )
    return NoTextError(
        f"{row.where}: no column named 'prompt' or 'text' (found: {row.names}). "
        "Rename the text's column to 'text'. For prompts you may name it with --column, and for neutral text with "
        "--neutral-column (in a recipe: data.column, eval.column, data.neutral_column)."
    )
