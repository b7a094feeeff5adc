import argparse
import resource
import sys

from .measures import MEASURES


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/overhead",
        description="Measures what the gateway costs, beside nginx. Exits with 1 on a missed target.",
    )
    parser.add_argument("measures", nargs="*", metavar="measure", help=f"of {', '.join(MEASURES)} (all)")
    names = parser.parse_args().measures or list(MEASURES)
    if unknown := [name for name in names if name not in MEASURES]:
        parser.error(f"no measure is named {unknown[0]}; choose from {', '.join(MEASURES)}")
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))

    print("| Measure | Paceline | nginx | Ratio | Target | Verdict |\n|---|---|---|---|---|---|")
    has_missed = False
    for figure in (figure for name in names for figure in MEASURES[name]()):
        is_met = figure.judged <= figure.most
        has_missed |= not is_met
        ours, target = f"{figure.paceline:,.1f} {figure.unit}", f"≤ {figure.most:g}"
        beside = f"{figure.nginx:,.1f} {figure.unit} | {figure.judged:.2f}" if figure.nginx else "|"
        print(
            f"| {figure.name} | {ours} | {beside} | {target} | {'met' if is_met else 'MISSED'} |", flush=True
        )
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
