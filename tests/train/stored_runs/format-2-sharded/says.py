def says_a(completion):
    return completion.count("a")
