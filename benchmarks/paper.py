"""The paper's Table I from 500 replicates, with the coverage of the bands."""

import bayes_tobitgam as tg

if __name__ == "__main__":
    study = tg.study.run(500, n_jobs=-1)
    print(study, study.table.round(3).to_string(), sep="\n\n")
