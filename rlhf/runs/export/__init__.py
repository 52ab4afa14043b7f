"""A trained model as a plain transformers folder: writing, checking, describing and uploading it."""
