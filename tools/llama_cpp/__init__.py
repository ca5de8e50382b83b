"""llama.cpp as a witness: writing a GGUF file as its converter would, and asking its programs about that file.

Nothing here reads our own tables of GGUF's names, so each checks the other.
"""
