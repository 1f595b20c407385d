def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU")


def pytest_terminal_summary(terminalreporter):
    """The line that `cargo xtask test` counts."""

    def count(*outcomes):
        return sum(len(terminalreporter.stats.get(it, [])) for it in outcomes)

    passed, failed = count("passed"), count("failed", "error")
    verdict = "FAILED" if failed else "ok"
    terminalreporter.write_line(f"test result: {verdict}. {passed} passed; {failed} failed")
