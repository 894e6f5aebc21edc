"""Open a model from a folder, a GGUF file or Hugging Face."""
