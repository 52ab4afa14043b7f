"""transformers' own models, with what training needs around them: loading, LoRA, packing and heads."""
