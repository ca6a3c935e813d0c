def opened(answer):
    return float(answer or 0)
