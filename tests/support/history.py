from nemo_rl.tracking import history


def read_history(folder):
    return map(history.load, history.files(folder))
