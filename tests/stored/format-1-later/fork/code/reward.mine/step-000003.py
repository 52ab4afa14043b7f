def checksum(completion_ids, answer, **_):
    return [(sum(ids) + len(text)) % 7 / 7 for ids, text in zip(completion_ids, answer, strict=True)]
