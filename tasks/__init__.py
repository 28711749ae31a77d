"""What is asked: prompts, function classes, prompt files and reference algorithms."""
