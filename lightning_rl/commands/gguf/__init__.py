"""`export --format gguf`: a model for llama.cpp and Ollama."""
