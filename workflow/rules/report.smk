# These rules read only published results, so a new style or new plotting code reruns nothing else.


# Draw one figure in each of `figure_formats`. The directory stays empty if the figure does not apply to the data.
rule figure:
    input:
        summary="<experiment>/summary.json",
        report_data="<experiment>/.report_data.bin",
        stamp="<experiment>/work/.knnpipe/report.stamp",
    output:
        report(
            directory("<experiment>/work/figures/{figure}"),
            caption="../report/figure.rst",
            category="Figures",
            labels={"figure": "{figure}"},
            patterns=["{name,[a-z_]+}.svg"],
        ),
    log:
        "<experiment>/work/logs/figure_{figure}.log",
    wildcard_constraints:
        **WILDCARD_PATTERNS,
    localrule: True
    params:
        caption=lambda wildcards, output: job_scripts.report.read_caption(output[0]),
    run:
        run_job(job_scripts.report.draw_figure_files, wildcards, input, output, log, threads, resources)


# Write the report, and publish it together with the figures.
rule report:
    input:
        summary="<experiment>/summary.json",
        report_data="<experiment>/.report_data.bin",
        figures=expand("<experiment>/work/figures/{figure}", figure=FIGURES),
    output:
        page=update(report("<experiment>/report.html", "../report/report.rst", "Report")),
        provenance=update("<experiment>/provenance.json"),
        config=update("<experiment>/resolved_config.yaml"),
        sources=expand("<experiment>/work/report/{name}", name=REPORT_FILES),
    log:
        "<experiment>/work/logs/report.log",
    localrule: True
    run:
        run_job(job_scripts.report.publish_report, wildcards, input, output, log, threads, resources)


# Any figure in any format, when a user or a rule asks for it by its path.
rule figure_file:
    input:
        summary="<experiment>/summary.json",
        report_data="<experiment>/.report_data.bin",
        page="<experiment>/report.html",
    output:
        update("<experiment>/figures/{figure}.{extension}"),
    log:
        "<experiment>/work/logs/figure_file_{figure}.{extension}.log",
    wildcard_constraints:
        **WILDCARD_PATTERNS,
    localrule: True
    run:
        run_job(job_scripts.report.publish_figure_file, wildcards, input, output, log, threads, resources)
