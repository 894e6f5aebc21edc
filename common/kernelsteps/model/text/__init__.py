"""Between text and tokens: the tokenizer, chat templates, and the answer as it is written."""
