def score(episode):
    return episode.calls[0].response_ids[0] / 100
