"""What methods learn from: samples, stored text, and the words at which samples turn toxic.

The methods import these modules, and reading a recipe imports the methods. So none of them may import torch.
"""
