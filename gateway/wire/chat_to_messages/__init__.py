"""Translation that lets a Chat Completions client use a Messages backend."""
