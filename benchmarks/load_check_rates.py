"""How often the check of the flow-weighted mean fails, on correct and on misspecified models."""

from benchmarks.common import print_table, run_simulation_grid

if __name__ == "__main__":
    from simulations.loads import evaluate_load_check

    designs = {"censored": (0.1, 0.7), "sigma": (0.6, 1.5)}
    print_table(
        "Independent errors", run_simulation_grid(evaluate_load_check, rows=(20, 200), **designs)
    )
    print_table(
        "Dependent errors",
        run_simulation_grid(
            evaluate_load_check, dependence=("ar", "ignored ar", "sites"), **designs
        ),
    )
    print_table(
        "Misspecified models",
        run_simulation_grid(
            evaluate_load_check,
            defect=("curve", "spread", "shape"),
            rows=(500,),
            censored=(0.1,),
            sigma=(1.0,),
        ),
    )
