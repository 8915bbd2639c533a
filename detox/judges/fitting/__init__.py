"""`judge train`: fitting a judge to labelled texts. Start reading at `train.py`."""
